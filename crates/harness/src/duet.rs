//! One rank's side of a connected pair, with the buffers and state to time and validate one size at a time.

use ferrybench_ranks::Group;
use ferrybench_results::Timing;
use ferrybench_results::record::{Path, Verification};
use ferrybench_transport::{Buffers, Endpoint};

use crate::bay::Bay;
use crate::checker::Checker;
use crate::error::Result;
use crate::exchange::Player;
use crate::layout::{self, Room};
use crate::notes;
use crate::pacer::Pacer;
use crate::placement::Placement;
use crate::plan::Plan;
use crate::stages::{Stage, Stages};
use crate::station::{self, Description, Station};

/// The endpoint, buffers and validator that a rank keeps across the sizes of a pt2pt benchmark.
pub(crate) struct Duet<'a> {
    pub(crate) pair: &'a Group,
    /// The ranks that synchronize with each other: the pair alone, or all pairs after
    /// [`synchronize_with`](Self::synchronize_with).
    pub(crate) everybody: &'a Group,
    pacer: Option<Pacer<'a>>,
    player: Player<'a>,
    checker: Checker,
    main: Bay,
    /// Separate buffers for the validation warm-up, if the plan has one.
    rehearsals: Option<Bay>,
    /// The rank that issues all copies, if both ranks use the same GPU.
    sole_driver: Option<usize>,
    /// Whether both ranks touch their messages on one GPU without MPS, so that their kernels are time-sliced.
    takes_turns: bool,
}

/// The parameters for measuring one message size.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'p> {
    pub(crate) plan: &'p Plan,
    pub(crate) size: usize,
    /// The numbers of warm-up iterations and of timed iterations.
    pub(crate) counts: (u64, u64),
    /// Whether the untimed validation pass follows the timed loop.
    pub(crate) has_pass: bool,
}

impl<'a> Duet<'a> {
    /// Connects the pair and allocates buffers that are large enough for all `plans`, which must have the same
    /// placement and transport settings. Collective over the pair.
    pub(crate) fn connect(
        pair: &'a Group,
        placement: &Placement,
        plans: &[Plan],
        seed: u32,
    ) -> Result<(Self, Description)> {
        let (plan, room) = (&plans[0], Room::of(plans));
        let buffers = Buffers { memory: plan.site.memory(pair), bytes: room.per_rank() };
        let (station, mut endpoint, description) =
            Station::connect(pair, placement, buffers, &plan.settings, (plan.min_size, plan.window))?;
        let mut bay = |bytes| Bay::new(&mut endpoint, &station, bytes);
        let (main, rehearsals) = (bay(room.main)?, room.rehearsals.map(bay).transpose()?);
        // Each pair has its own seed, so that a message delivered to the wrong pair fails validation.
        let checker = Checker::new(station.gpu.as_ref(), pair, seed.wrapping_add(pair.name(0) as u32))?;
        let (player, sole_driver) = (Player::new(endpoint, pair.rank()), station.sole_driver);
        let takes_turns = notes::touching_in_turns(plan, &description.ranks).is_some();
        Ok((
            Self { pair, everybody: pair, pacer: None, player, checker, main, rehearsals, sole_driver, takes_turns },
            description,
        ))
    }

    /// Makes every later iteration start at the same time on all pairs of `world`. Collective over `world`.
    pub(crate) fn join(&mut self, everybody: &'a Group, plan: &Plan) -> Result<()> {
        // Rank 0 relays the other ranks' setup messages, which it can do only after it has connected its own pair.
        everybody.barrier()?;
        (self.everybody, self.pacer) = (everybody, Some(Pacer::new(everybody, plan)?));
        Ok(())
    }

    pub(crate) fn endpoint(&self) -> &Endpoint<'a> {
        &self.player.endpoint
    }

    /// Returns the paths of the timed messages of a size, indexed by sending rank.
    pub(crate) fn paths(&self, plan: &Plan, size: usize) -> Result<[Path; 2]> {
        let flows = layout::timed(plan, size);
        let path =
            |from: usize| station::path(self.endpoint(), self.pair, from, flows[from].slots.len, flows[from].batch);
        Ok([path(0)?, path(1)?])
    }

    /// Times and validates one size, and returns the result of `share`. Collective.
    ///
    /// `share` receives the iteration times, which only the initiator has, and this rank's validation results.
    pub(crate) fn play<T>(
        &mut self,
        Piece { plan, size, counts, has_pass }: Piece,
        share: impl FnOnce(Option<Timing>, Verification) -> Result<T>,
    ) -> Result<T> {
        let mut stages = Stages {
            plan,
            everybody: self.everybody,
            pair: self.pair,
            pacer: self.pacer.as_mut(),
            size,
            counts,
            player: &mut self.player,
            checker: &mut self.checker,
            main: &self.main,
            rehearsals: self.rehearsals.as_ref(),
            sole_driver: self.sole_driver,
            takes_turns: self.takes_turns,
            stage: Stage::Preparation,
            mismatch: None,
        };
        let outcome = stages.time().and_then(|samples| {
            has_pass.then(|| stages.pass_both_ways()).transpose()?;
            share(samples.timing(), stages.checker.take_tally())
        });
        outcome.map_err(|error| error.at(stages.whereabouts()))
    }

    /// Unmaps and frees the buffers, in the order that CUDA requires. Collective.
    pub(crate) fn finish(mut self) -> Result<()> {
        [self.main].into_iter().chain(self.rehearsals).try_for_each(|bay| bay.close(&mut self.player.endpoint))?;
        // The barrier keeps a rank from closing its connections while another rank is still using them.
        Ok(self.everybody.barrier()?)
    }
}
