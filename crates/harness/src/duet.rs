//! A connected pair of ranks with its buffers, which times and checks one size at a time.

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

pub(crate) struct Duet<'a> {
    pub(crate) pair: &'a Group,
    /// The ranks that it keeps in step with: its own, unless it has joined others.
    pub(crate) everybody: &'a Group,
    pacer: Option<Pacer<'a>>,
    player: Player<'a>,
    checker: Checker,
    main: Bay,
    rehearsals: Option<Bay>,
    /// The rank that does all the copying on a GPU that both use.
    sole_driver: Option<usize>,
    takes_turns: bool,
}

/// One measurement.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'p> {
    pub(crate) plan: &'p Plan,
    pub(crate) size: usize,
    /// The untimed and the timed iterations.
    pub(crate) counts: (u64, u64),
    /// Whether the untimed pass follows them.
    pub(crate) has_pass: bool,
}

impl<'a> Duet<'a> {
    /// Connects with room for each of `plans`, which have the same site and settings.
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
        // So that a message that reaches the wrong pair is wrong there.
        let checker = Checker::new(station.gpu.as_ref(), pair, seed.wrapping_add(pair.name(0) as u32))?;
        let (player, sole_driver) = (Player::new(endpoint, pair.rank()), station.sole_driver);
        let takes_turns = notes::touching_in_turns(plan, &description.ranks).is_some();
        Ok((
            Self { pair, everybody: pair, pacer: None, player, checker, main, rehearsals, sole_driver, takes_turns },
            description,
        ))
    }

    /// From now on, starts every iteration together with all other pairs.
    pub(crate) fn join(&mut self, everybody: &'a Group, plan: &Plan) -> Result<()> {
        // Only now is rank 0 free to pass on what the others have to arrange.
        everybody.barrier()?;
        (self.everybody, self.pacer) = (everybody, Some(Pacer::new(everybody, plan)?));
        Ok(())
    }

    pub(crate) fn endpoint(&self) -> &Endpoint<'a> {
        &self.player.endpoint
    }

    /// The paths that the timed messages of a size take, by sender.
    pub(crate) fn paths(&self, plan: &Plan, size: usize) -> Result<[Path; 2]> {
        let flows = layout::timed(plan, size);
        let path =
            |from: usize| station::path(self.endpoint(), self.pair, from, flows[from].slots.len, flows[from].batch);
        Ok([path(0)?, path(1)?])
    }

    /// Gives `share` this rank's times, if it leads, and what it has checked.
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

    /// Gives the buffers back in the order that CUDA asks for.
    pub(crate) fn finish(mut self) -> Result<()> {
        [self.main].into_iter().chain(self.rehearsals).try_for_each(|bay| bay.close(&mut self.player.endpoint))?;
        // No rank hangs up on one that is still at work.
        Ok(self.everybody.barrier()?)
    }
}
