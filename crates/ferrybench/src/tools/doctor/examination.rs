//! Collects the doctor's facts: first the inventory of every rank's devices, then a trial of each transport between
//! pairs of ranks.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use ferrybench_doctor::facts::{Facts, Outcome, Rank, Trial};
use ferrybench_doctor::gather::{self, Probe, Step};
use ferrybench_ranks::Group;
use ferrybench_system::binding_for_now;
use ferrybench_transport::{MPI, Settings};

use super::trials::Series;
use super::worker::Errand;
use crate::errands::{self, Launch, Stop};
use crate::failure::{Exit, Failure};
use crate::rites::LastRites;
use crate::starter::Starter;
use crate::{fresh, interruption, mpi};

/// The names of the transports to try: first those for host buffers, then those for device buffers.
type Transports = [&'static [&'static str]; 2];

const WITHIN_A_NODE: Transports = [&["shm", "tcp", "verbs"], &["staged", "ipc", "resident", "gdrcopy", "gdr"]];
const BETWEEN_NODES: Transports = [&["tcp", "verbs"], &["staged", "gdrcopy", "gdr"]];
/// How many timeouts a rank may spend on one round of trials before the other ranks give up: two for each trial, plus a
/// margin.
const SLACK: u32 = 20;
/// How many timeouts a rank may spend on the inventory or on one worker.
const SLACK_OF_A_STEP: u32 = 5;

/// A function that prints and saves the facts so far when MPI hangs or aborts. It receives the MPI trials.
type Rescue = Arc<dyn Fn(Vec<Trial>) -> Result<(), Failure> + Send + Sync>;

/// Runs the inventory and the transport trials.
pub(super) struct Examination {
    pub(super) settings: Settings,
    /// How long one step may go without progress.
    pub(super) timeout: Duration,
}

impl Examination {
    /// Collects the facts when no launcher started this process. Each worker starts its own second rank.
    pub(super) fn alone(&self) -> Result<(Vec<Rank>, Vec<Trial>), Failure> {
        let (rank, mut trials) = (self.own_facts(Probe::new(0, false))?, self.try_pair(None, WITHIN_A_NODE)?);
        trials.push(without_mpi("it takes a launcher: mpirun -np 2 ferry doctor"));
        Ok((vec![rank], trials))
    }

    /// Collects the facts of all ranks. Rank 0's `facts` grow with each step, so they are usable after a failure.
    /// Collective.
    pub(super) fn together(&self, group: &Group, facts: &mut Facts) -> Result<(), Failure> {
        // The other ranks wait twice as long as rank 0, because only rank 0 knows which rank is late.
        let allow =
            |timeouts: u32| group.set_slack(self.timeout.saturating_mul(timeouts << u32::from(group.rank() > 0)));
        let announce = |failure: &Failure| group.abort(false, failure.text());
        allow(SLACK_OF_A_STEP);
        facts.ranks = group.collect(self.own_facts(Probe::new(group.local_rank(), true)).inspect_err(announce)?)?;
        for (round, transports) in rounds(group) {
            group.barrier()?;
            let own = round.into_iter().find(|pair| pair.contains(&group.rank()));
            // Use the plain timeout here. A rank whose partner has stopped must return before rank 0 blames it for the
            // delay.
            allow(0);
            let own = own.map(|ranks| (ranks, group.pair_with(ranks[0] + ranks[1] - group.rank())));
            allow(SLACK);
            // Rank 0 relays the messages that connect the other pairs, which it cannot do once its own trial has begun.
            group.barrier()?;
            let trials = own.into_iter().flat_map(|(ranks, pair)| {
                let tried = pair.map_err(Failure::from).and_then(|pair| self.try_pair(Some(&pair), transports));
                let tried = tried.unwrap_or_else(|failure| {
                    let outcome = if failure.exit == Exit::Unavailable { Outcome::Unavailable } else { Outcome::Broke };
                    let unreached = self.series(&["tcp"], false).trial("tcp", outcome, failure.text());
                    Vec::from_iter((group.rank() == ranks[0]).then_some(unreached))
                });
                tried.into_iter().map(move |trial| Trial { ranks, ..trial })
            });
            facts.trials.extend(group.collect(trials.collect::<Vec<_>>())?.concat());
        }
        // Keep every rank here until all have finished.
        Ok(group.barrier()?)
    }

    /// Tries MPI in this process, between rank 0 and the first rank on another node, or rank 1 if there is only one
    /// node. If MPI aborts, the job must end, because a rank may never return from it. Collective.
    pub(super) fn try_mpi(&self, group: &Group, rescue: Rescue) -> Result<Vec<Trial>, Failure> {
        let ranks = [0, (1..group.size()).find(|&rank| !group.node(rank).is_same(group.node(0))).unwrap_or(1)];
        let mut trials = Vec::new();
        for series in [false, true].map(|on_gpu| self.series(&[MPI], on_gpu)) {
            let (lost, so_far, rescue) = (series.clone(), trials.clone(), rescue.clone());
            let give_up = move |failure: &Failure| {
                let last = match interruption::check() {
                    Ok(()) => lost.trial(MPI, Outcome::Broke, failure.text()),
                    Err(interrupted) => lost.trial(MPI, Outcome::Untried, interrupted.text()),
                };
                let last = Trial { ranks, ..last };
                rescue([so_far, vec![last]].concat())
            };
            let rites = LastRites::new(give_up.clone());
            let tried = ranks.contains(&group.rank()).then(|| in_place(group, ranks[1] - group.rank(), &series));
            let tried = tried.transpose().inspect_err(|failure| group.abort(false, failure.text()));
            let tried = tried.and_then(|trial| Ok(group.barrier().map(|()| trial)?));
            drop(rites);
            match tried {
                Ok(trial) => trials.extend(trial.map(|trial| Trial { ranks, ..trial })),
                Err(failure) => return give_up(&failure).and(Err(failure)),
            }
        }
        Ok(trials)
    }

    /// Returns the inventory of this rank, which a worker collects. If the worker fails, the inventory records the step
    /// that it was in.
    fn own_facts(&self, probe: Probe) -> Result<Rank, Failure> {
        let command =
            fresh::this_program(errands::words("doctor", &Errand::Devices(probe))).map_err(fresh::cannot_start)?;
        let (mut launch, mut last) =
            (Launch::start(command, self.timeout)?, Step { next: Some("starting".into()), ..Step::default() });
        while let Some(step) = launch.hear() {
            last = step;
        }
        let stop = launch.end(last.next.is_none(), "early")?;
        let doing = last.next.unwrap_or("ending".into());
        last.devices.interrupted = stop.map(|stop| format!("while {doing}, {}", stop.reason));
        Ok(gather::rank(last.devices))
    }

    fn series(&self, transports: &[&str], on_gpu: bool) -> Series {
        let transports = transports.iter().map(|&name| name.into()).collect();
        Series { transports, on_gpu, settings: self.settings.clone(), timeout: self.timeout }
    }

    /// Tries `transports` on one pair of ranks, and returns the trials on the pair's first rank only. If a trial kills
    /// its worker, a new worker runs the remaining ones.
    fn try_pair(&self, pair: Option<&Group>, transports: Transports) -> Result<Vec<Trial>, Failure> {
        pair.iter().for_each(|pair| pair.set_slack(self.timeout.saturating_mul(SLACK_OF_A_STEP)));
        // Use this rank's own path of the GDRCopy library, which may differ between nodes.
        let own = |series: &Series| {
            let settings =
                Settings { gdrcopy_library: self.settings.gdrcopy_library.clone(), ..series.settings.clone() };
            fresh::this_program(errands::words("doctor", &Errand::Trials(Series { settings, ..series.clone() }.into())))
        };
        let starter = Starter { group: pair, command: &own, quiet: true, timeout: self.timeout };
        if let Some(pair) = pair.filter(|pair| pair.rank() > 0) {
            return starter.follow_with_own_slack(pair, |_, _| false).map(|()| Vec::new());
        }
        let mut trials = Vec::new();
        for (mut left, on_gpu) in transports.into_iter().zip([false, true]) {
            while !left.is_empty() {
                let told = self.launch(&starter, self.series(left, on_gpu))?;
                left = &left[told.len().min(left.len())..];
                trials.extend(told);
            }
        }
        Ok(trials)
    }

    /// Runs `batch` in one pair of worker processes. Returns the trials that they got through, which is at least one.
    fn launch(&self, starter: &Starter<Series>, series: Series) -> Result<Vec<Trial>, Failure> {
        let mut launch = Launch::<Trial>::start(starter.announce(series.clone())?, self.timeout)?;
        let mut told: Vec<_> = iter::from_fn(|| launch.hear()).collect();
        let next = series.transports.get(told.len());
        let stop = launch.end(next.is_none(), "early")?;
        // If the last reported trial did not finish, it may be why the worker exited, so the next one is not blamed.
        let was_under_way = told.last().is_none_or(|last| matches!(last.outcome, Outcome::Works | Outcome::WrongData));
        if let Some((next, Stop { unavailable, reason })) = next.zip(stop).filter(|_| was_under_way) {
            told.push(series.trial(next, if unavailable { Outcome::Unavailable } else { Outcome::Broke }, reason));
        }
        Ok(told)
    }
}

/// Runs one MPI trial with `peer` in this process. Fails if MPI aborts, but not if it is unavailable.
fn in_place(group: &Group, peer: usize, series: &Series) -> Result<Trial, Failure> {
    let (pair, mut told) = (group.pair_with(peer)?, Trial::default());
    if let Err(failure) = mpi::running() {
        return Ok(series.trial(MPI, Outcome::Unavailable, failure.text()));
    }
    let outcome = binding_for_now(|| series.run(&pair, &mut |trial| told = trial));
    outcome.err().filter(|error| !error.is_unavailable()).map_or(Ok(told), |error| Err(Failure::from(&error)))
}

/// Returns the entry for an MPI trial that was not attempted.
pub(super) fn without_mpi(why: &str) -> Trial {
    Trial { transport: MPI.into(), outcome: Outcome::Untried, detail: why.into(), ..Trial::default() }
}

/// Returns rounds of disjoint pairs. Every rank is paired with another rank on its node, and every node with another
/// node, where there is one.
fn rounds(group: &Group) -> Vec<(Vec<[usize; 2]>, Transports)> {
    let nodes = group.sets(|first, other| first.is_same(other));
    let firsts = [nodes.iter().map(|ranks| ranks[0]).collect()];
    let rounds = [(&nodes[..], WITHIN_A_NODE), (&firsts, BETWEEN_NODES)]
        .map(|(sets, transports)| pair_off(sets).map(|round| (round, transports)));
    rounds.into_iter().flatten().filter(|(round, _)| !round.is_empty()).collect()
}

/// Returns two rounds. The first pairs adjacent ranks in each set. The second pairs the last two ranks of each set of
/// odd size.
fn pair_off(sets: &[Vec<usize>]) -> [Vec<[usize; 2]>; 2] {
    let odd = sets.iter().filter(|set| set.len() % 2 == 1).filter_map(|set| set.last_chunk().copied());
    [sets.iter().flat_map(|set| set.as_chunks().0).copied().collect(), odd.collect()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_that_is_not_alone_in_its_set_gets_a_partner() {
        let sets = [vec![0, 1, 2, 3], vec![4], vec![5, 6, 7]];
        assert_eq!(pair_off(&sets), [vec![[0, 1], [2, 3], [5, 6]], vec![[6, 7]]]);
    }
}
