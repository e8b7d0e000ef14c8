//! Gathering the facts: every rank's devices, and then trials between pairs of ranks.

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

/// Those between host buffers, and those between device buffers.
type Transports = [&'static [&'static str]; 2];

const WITHIN_A_NODE: Transports = [&["shm", "tcp", "verbs"], &["staged", "ipc", "resident", "gdrcopy", "gdr"]];
const BETWEEN_NODES: Transports = [&["tcp", "verbs"], &["staged", "gdrcopy", "gdr"]];
/// How many timeouts a rank may sit out before the others give it up: two for each trial, and some.
const SLACK: u32 = 20;
const SLACK_OF_A_STEP: u32 = 5;

/// Prints and saves what there is, given the trials of an MPI that has not come back.
type Rescue = Arc<dyn Fn(Vec<Trial>) -> Result<(), Failure> + Send + Sync>;

pub(super) struct Examination {
    pub(super) settings: Settings,
    pub(super) timeout: Duration,
}

impl Examination {
    /// With no launcher, each trial starts both its ranks.
    pub(super) fn alone(&self) -> Result<(Vec<Rank>, Vec<Trial>), Failure> {
        let (rank, mut trials) = (self.own_facts(Probe::new(0, false))?, self.try_pair(None, WITHIN_A_NODE)?);
        trials.push(without_mpi("it takes a launcher: mpirun -np 2 ferry doctor"));
        Ok((vec![rank], trials))
    }

    /// Adds to the facts of rank 0 as it goes.
    pub(super) fn together(&self, group: &Group, facts: &mut Facts) -> Result<(), Failure> {
        // Rank 0 gives up first, because it knows who is late.
        let allow =
            |timeouts: u32| group.set_slack(self.timeout.saturating_mul(timeouts << u32::from(group.rank() > 0)));
        let announce = |failure: &Failure| group.abort(false, failure.text());
        allow(SLACK_OF_A_STEP);
        facts.ranks = group.collect(self.own_facts(Probe::new(group.local_rank(), true)).inspect_err(announce)?)?;
        for (round, transports) in rounds(group) {
            group.barrier()?;
            let own = round.into_iter().find(|pair| pair.contains(&group.rank()));
            // A rank whose partner has stopped must be back before rank 0 takes it for the one that is late.
            allow(0);
            let own = own.map(|ranks| (ranks, group.pair_with(ranks[0] + ranks[1] - group.rank())));
            allow(SLACK);
            // Rank 0 passes on what the others have to arrange, which it cannot during a trial of its own.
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
        // No rank leaves while another is still at work.
        Ok(group.barrier()?)
    }

    /// In this very process, between rank 0 and the first rank on another node, or else rank 1. After an MPI has broken, a
    /// rank may be inside it for ever, so the job has to end.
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

    /// Only the pair's first rank gets the trials. One that ends its processes costs no other.
    fn try_pair(&self, pair: Option<&Group>, transports: Transports) -> Result<Vec<Trial>, Failure> {
        pair.iter().for_each(|pair| pair.set_slack(self.timeout.saturating_mul(SLACK_OF_A_STEP)));
        // The libraries may be in another place on each node.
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

    /// The trials that one pair of processes gets through, which is at least one.
    fn launch(&self, starter: &Starter<Series>, series: Series) -> Result<Vec<Trial>, Failure> {
        let mut launch = Launch::<Trial>::start(starter.announce(series.clone())?, self.timeout)?;
        let mut told: Vec<_> = iter::from_fn(|| launch.hear()).collect();
        let next = series.transports.get(told.len());
        let stop = launch.end(next.is_none(), "early")?;
        // After a trial that did not run to its end, they may have stopped for that one.
        let was_under_way = told.last().is_none_or(|last| matches!(last.outcome, Outcome::Works | Outcome::WrongData));
        if let Some((next, Stop { unavailable, reason })) = next.zip(stop).filter(|_| was_under_way) {
            told.push(series.trial(next, if unavailable { Outcome::Unavailable } else { Outcome::Broke }, reason));
        }
        Ok(told)
    }
}

/// Fails if it has broken.
fn in_place(group: &Group, peer: usize, series: &Series) -> Result<Trial, Failure> {
    let (pair, mut told) = (group.pair_with(peer)?, Trial::default());
    if let Err(failure) = mpi::running() {
        return Ok(series.trial(MPI, Outcome::Unavailable, failure.text()));
    }
    let outcome = binding_for_now(|| series.run(&pair, &mut |trial| told = trial));
    outcome.err().filter(|error| !error.is_unavailable()).map_or(Ok(told), |error| Err(Failure::from(&error)))
}

pub(super) fn without_mpi(why: &str) -> Trial {
    Trial { transport: MPI.into(), outcome: Outcome::Untried, detail: why.into(), ..Trial::default() }
}

/// Rounds of disjoint pairs, in which every rank meets one of its node, and every node another.
fn rounds(group: &Group) -> Vec<(Vec<[usize; 2]>, Transports)> {
    let nodes = group.sets(|first, other| first.is_same(other));
    let firsts = [nodes.iter().map(|ranks| ranks[0]).collect()];
    let rounds = [(&nodes[..], WITHIN_A_NODE), (&firsts, BETWEEN_NODES)]
        .map(|(sets, transports)| pair_off(sets).map(|round| (round, transports)));
    rounds.into_iter().flatten().filter(|(round, _)| !round.is_empty()).collect()
}

/// Neighbours in each set, and then its odd one out with the one before.
fn pair_off(sets: &[Vec<usize>]) -> [Vec<[usize; 2]>; 2] {
    let odd = sets.iter().filter(|set| set.len() % 2 == 1).filter_map(|set| set.last_chunk().copied());
    [sets.iter().flat_map(|set| set.as_chunks().0).copied().collect(), odd.collect()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everybody_who_has_company_gets_a_partner() {
        let sets = [vec![0, 1, 2, 3], vec![4], vec![5, 6, 7]];
        assert_eq!(pair_off(&sets), [vec![[0, 1], [2, 3], [5, 6]], vec![[6, 7]]]);
    }
}
