//! One rank's side of a connected pair, with the buffers and state to time and validate one size at a time.

use ferrybench_bootstrap::Group;
use ferrybench_record::{PathRecord, Verification};
use ferrybench_transport::{BufferSpec, Endpoint};

use super::buffer_pair::BufferPair;
use super::iteration_barrier::IterationBarrier;
use super::layout::{self, BufferSizes};
use super::notes;
use super::pair_context::{self, PairContext, PairDescription};
use super::pt2pt_loop::Pt2ptLoop;
use super::timed_loop::{Stage, TimedLoop};
use super::validator::Validator;
use crate::error::Result;
use crate::placement::Placement;
use crate::plan::{IterationCounts, Plan};
use crate::workload::RankResult;

/// The timed loop and the buffers that a rank keeps across the sizes of a pt2pt benchmark.
pub(crate) struct ConnectedPair<'a> {
    timed_loop: TimedLoop<'a>,
    main_buffers: BufferPair,
    /// Separate buffers for the validation warm-up (the untimed exchanges after each check), if the plan has one.
    validation_warmup_buffers: Option<BufferPair>,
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
        let main_buffers = allocate(sizes.main)?;
        let validation_warmup_buffers = sizes.validation_warmup.map(allocate).transpose()?;
        let timed_loop = TimedLoop {
            world: pair,
            pair,
            barrier: None,
            // Each pair has its own seed, so that a message delivered to the wrong pair fails validation.
            validator: Validator::new(context.gpu.as_ref(), pair, seed.wrapping_add(pair.world_rank(0) as u32))?,
            pt2pt: Pt2ptLoop::new(endpoint, pair.rank()),
            shared_gpu_initiator: context.shared_gpu_initiator,
            is_time_sliced: notes::time_sliced_touch(plan, &description.ranks).is_some(),
            stage: Stage::Preparation,
            mismatch: None,
        };
        Ok((Self { timed_loop, main_buffers, validation_warmup_buffers }, description))
    }

    /// Makes every later iteration start at the same time on all pairs of `world`. Collective over `world`.
    pub(crate) fn synchronize_with(&mut self, world: &'a Group, plan: &Plan) -> Result<()> {
        // Rank 0 relays the other ranks' setup messages, which it can do only after it has connected its own pair.
        world.barrier()?;
        (self.timed_loop.world, self.timed_loop.barrier) = (world, Some(IterationBarrier::new(world, plan)?));
        Ok(())
    }

    pub(crate) fn pair(&self) -> &'a Group {
        self.timed_loop.pair
    }

    pub(crate) fn endpoint(&self) -> &Endpoint<'a> {
        &self.timed_loop.pt2pt.endpoint
    }

    /// Returns the paths (the transport and mechanism) of the timed messages of a size, indexed by sending rank.
    pub(crate) fn paths(&self, plan: &Plan, size: usize) -> Result<[PathRecord; 2]> {
        let flows = layout::timed(plan, size);
        let path = |from: usize| {
            pair_context::path(self.endpoint(), self.pair(), from, flows[from].slots.len, flows[from].batch)
        };
        Ok([path(0)?, path(1)?])
    }

    /// Times and validates one size. Only the initiator's result has a timing. Collective.
    pub(crate) fn measure(
        &mut self,
        plan: &Plan,
        size: usize,
        counts: IterationCounts,
        has_validation_pass: bool,
    ) -> Result<RankResult> {
        let Self { timed_loop, main_buffers, validation_warmup_buffers } = self;
        let samples = timed_loop.run(plan, size, counts, main_buffers, validation_warmup_buffers.as_ref())?;
        if has_validation_pass {
            timed_loop.run_validation_passes(main_buffers, layout::validation_pass(plan, size))?;
        }
        let verification = timed_loop.validator.take_verification();
        Ok(RankResult { timings: samples.timing().into_iter().collect(), verification })
    }

    /// Runs only the untimed validation pass of one size. Collective.
    pub(crate) fn validate(&mut self, plan: &Plan, size: usize) -> Result<Verification> {
        self.timed_loop.run_validation_passes(&self.main_buffers, layout::validation_pass(plan, size))?;
        Ok(self.timed_loop.validator.take_verification())
    }

    /// Names the stage that the last measurement reached, and any earlier mismatch, for an error message.
    pub(crate) fn stage(&self) -> String {
        let TimedLoop { stage, mismatch, validator, .. } = &self.timed_loop;
        match mismatch.clone().or_else(|| validator.first_mismatch()) {
            Some(mismatch) => format!("{stage}; before that, {mismatch}"),
            None => stage.to_string(),
        }
    }

    /// Unmaps and frees the buffers, in the order that CUDA requires. Collective.
    pub(crate) fn finish(mut self) -> Result<()> {
        for buffers in [self.main_buffers].into_iter().chain(self.validation_warmup_buffers) {
            buffers.close(&mut self.timed_loop.pt2pt.endpoint)?;
        }
        // The barrier keeps a rank from closing its connections while another rank is still using them.
        Ok(self.timed_loop.world.barrier()?)
    }
}
