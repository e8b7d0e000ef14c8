//! One rank's side of a connected pair, with the buffers and state to time and validate one size at a time.

use ferrybench_bootstrap::Group;
use ferrybench_record::{PathRecord, Timing, Verification};
use ferrybench_transport::{BufferSpec, Endpoint};

use super::buffer_pair::BufferPair;
use super::iteration_barrier::IterationBarrier;
use super::layout::{self, BufferSizes};
use super::pt2pt_loop::Pt2ptLoop;
use super::timed_loop::{Stage, TimedLoop};
use super::validator::Validator;
use crate::error::Result;
use crate::pair_context::{PairContext, PairDescription};
use crate::placement::Placement;
use crate::plan::Plan;
use crate::{notes, pair_context};

/// The endpoint, buffers and validator that a rank keeps across the sizes of a pt2pt benchmark.
pub(crate) struct ConnectedPair<'a> {
    pub(crate) pair: &'a Group,
    /// The ranks that synchronize with each other: the pair alone, or all pairs after
    /// [`synchronize_with`](Self::synchronize_with).
    pub(crate) world: &'a Group,
    barrier: Option<IterationBarrier<'a>>,
    pt2pt: Pt2ptLoop<'a>,
    validator: Validator,
    main_buffers: BufferPair,
    /// Separate buffers for the validation warm-up, if the plan has one.
    validation_warmup_buffers: Option<BufferPair>,
    /// The rank that issues all copies, if both ranks use the same GPU.
    shared_gpu_initiator: Option<usize>,
    /// Whether both ranks touch their messages on one GPU without MPS, so that their kernels are time-sliced.
    is_time_sliced: bool,
}

/// The parameters for measuring one message size.
#[derive(Clone, Copy)]
pub(crate) struct SizeSpec<'p> {
    pub(crate) plan: &'p Plan,
    pub(crate) size: usize,
    /// The numbers of warm-up iterations and of timed iterations.
    pub(crate) counts: (u64, u64),
    /// Whether the untimed validation pass follows the timed loop.
    pub(crate) has_validation_pass: bool,
}

impl<'a> ConnectedPair<'a> {
    /// Connects the pair and allocates buffers that are large enough for all `plans`, which must have the same
    /// placement and transport settings. Collective over the pair.
    pub(crate) fn connect(
        pair: &'a Group,
        placement: &Placement,
        plans: &[Plan],
        seed: u32,
    ) -> Result<(Self, PairDescription)> {
        let (plan, sizes) = (&plans[0], BufferSizes::for_plans(plans));
        let buffers = BufferSpec { memory: plan.placement.memory(pair), bytes: sizes.per_rank() };
        let (context, mut endpoint, description) =
            PairContext::connect(pair, placement, buffers, &plan.settings, (plan.min_size, plan.window))?;
        let mut allocate = |bytes| BufferPair::new(&mut endpoint, &context, bytes);
        let (main_buffers, validation_warmup_buffers) =
            (allocate(sizes.main)?, sizes.validation_warmup.map(allocate).transpose()?);
        // Each pair has its own seed, so that a message delivered to the wrong pair fails validation.
        let validator = Validator::new(context.gpu.as_ref(), pair, seed.wrapping_add(pair.world_rank(0) as u32))?;
        let (pt2pt, shared_gpu_initiator) = (Pt2ptLoop::new(endpoint, pair.rank()), context.shared_gpu_initiator);
        let is_time_sliced = notes::time_sliced_touch(plan, &description.ranks).is_some();
        Ok((
            Self {
                pair,
                world: pair,
                barrier: None,
                pt2pt,
                validator,
                main_buffers,
                validation_warmup_buffers,
                shared_gpu_initiator,
                is_time_sliced,
            },
            description,
        ))
    }

    /// Makes every later iteration start at the same time on all pairs of `world`. Collective over `world`.
    pub(crate) fn synchronize_with(&mut self, world: &'a Group, plan: &Plan) -> Result<()> {
        // Rank 0 relays the other ranks' setup messages, which it can do only after it has connected its own pair.
        world.barrier()?;
        (self.world, self.barrier) = (world, Some(IterationBarrier::new(world, plan)?));
        Ok(())
    }

    pub(crate) fn endpoint(&self) -> &Endpoint<'a> {
        &self.pt2pt.endpoint
    }

    /// Returns the paths of the timed messages of a size, indexed by sending rank.
    pub(crate) fn paths(&self, plan: &Plan, size: usize) -> Result<[PathRecord; 2]> {
        let flows = layout::timed(plan, size);
        let path = |from: usize| {
            pair_context::path(self.endpoint(), self.pair, from, flows[from].slots.len, flows[from].batch)
        };
        Ok([path(0)?, path(1)?])
    }

    /// Times and validates one size, and returns the result of `share`. Collective.
    ///
    /// `share` receives the iteration times, which only the initiator has, and this rank's validation results.
    pub(crate) fn measure<T>(
        &mut self,
        SizeSpec { plan, size, counts, has_validation_pass }: SizeSpec,
        share: impl FnOnce(Option<Timing>, Verification) -> Result<T>,
    ) -> Result<T> {
        let mut timed_loop = TimedLoop {
            plan,
            world: self.world,
            pair: self.pair,
            barrier: self.barrier.as_mut(),
            size,
            counts,
            pt2pt: &mut self.pt2pt,
            validator: &mut self.validator,
            main_buffers: &self.main_buffers,
            validation_warmup_buffers: self.validation_warmup_buffers.as_ref(),
            shared_gpu_initiator: self.shared_gpu_initiator,
            is_time_sliced: self.is_time_sliced,
            stage: Stage::Preparation,
            mismatch: None,
        };
        let outcome = timed_loop.run().and_then(|samples| {
            has_validation_pass.then(|| timed_loop.run_validation_passes()).transpose()?;
            share(samples.timing(), timed_loop.validator.take_verification())
        });
        outcome.map_err(|error| error.at(timed_loop.error_context()))
    }

    /// Unmaps and frees the buffers, in the order that CUDA requires. Collective.
    pub(crate) fn finish(mut self) -> Result<()> {
        [self.main_buffers]
            .into_iter()
            .chain(self.validation_warmup_buffers)
            .try_for_each(|buffers| buffers.close(&mut self.pt2pt.endpoint))?;
        // The barrier keeps a rank from closing its connections while another rank is still using them.
        Ok(self.world.barrier()?)
    }
}
