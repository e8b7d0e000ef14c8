//! Collects the doctor's facts: first the inventory of every rank's devices, then a trial of each transport between
//! pairs of ranks.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use ferrybench_bootstrap::Group;
use ferrybench_doctor::facts::{Facts, RankFacts, TransportTrial, TrialOutcome};
use ferrybench_doctor::inventory::{self, DeviceProbe, ProbeProgress};
use ferrybench_system::with_affinity_restored;
use ferrybench_transport::{MPI, TransportSettings};

use super::trials::TrialBatch;
use super::worker::WorkerRequest;
use crate::child::worker_protocol::{Worker, WorkerFailure};
use crate::child::{Supervisor, respawn, worker_protocol};
use crate::run::mpi;
use crate::shutdown::failure::{Exit, Failure};
use crate::shutdown::hooks::ShutdownHook;
use crate::shutdown::signals;

/// The names of the transports to try: first those for host buffers, then those for device buffers.
type Transports = [&'static [&'static str]; 2];

const INTRA_NODE: Transports = [&["shm", "tcp", "verbs"], &["staged", "ipc", "resident", "gdrcopy", "gdr"]];
const INTER_NODE: Transports = [&["tcp", "verbs"], &["staged", "gdrcopy", "gdr"]];
/// How many timeouts a rank may spend on one round of trials before the other ranks give up: two for each trial, plus a
/// margin.
const TIMEOUTS_PER_ROUND: u32 = 20;
/// How many timeouts a rank may spend on the inventory or on one worker.
const TIMEOUTS_PER_STEP: u32 = 5;

/// A function that prints and saves the facts so far when MPI hangs or aborts. It receives the MPI trials.
type SavePartial = Arc<dyn Fn(Vec<TransportTrial>) -> Result<(), Failure> + Send + Sync>;

/// Runs the inventory and the transport trials.
pub(super) struct ProbeRunner {
    pub(super) settings: TransportSettings,
    /// How long one step may go without progress.
    pub(super) timeout: Duration,
}

impl ProbeRunner {
    /// Collects the facts when no launcher started this process. Each worker starts its own second rank.
    pub(super) fn collect_alone(&self) -> Result<(Vec<RankFacts>, Vec<TransportTrial>), Failure> {
        let (rank, mut trials) = (self.inventory(DeviceProbe::new(0, false))?, self.try_pair(None, INTRA_NODE)?);
        trials.push(untried_mpi("it takes a launcher: mpirun -np 2 ferry doctor"));
        Ok((vec![rank], trials))
    }

    /// Collects the facts of all ranks. Rank 0's `facts` grow with each step, so they are usable after a failure.
    /// Collective.
    pub(super) fn collect_in_group(&self, group: &Group, facts: &mut Facts) -> Result<(), Failure> {
        // The other ranks wait twice as long as rank 0, because only rank 0 knows which rank is late.
        let extend_timeout =
            |timeouts: u32| group.extend_timeout(self.timeout.saturating_mul(timeouts << u32::from(group.rank() > 0)));
        let abort = |failure: &Failure| group.abort(false, failure.text());
        extend_timeout(TIMEOUTS_PER_STEP);
        facts.ranks = group.gather(self.inventory(DeviceProbe::new(group.local_rank(), true)).inspect_err(abort)?)?;
        for (round, transports) in rounds(group) {
            group.barrier()?;
            let own = round.into_iter().find(|pair| pair.contains(&group.rank()));
            // Use the plain timeout here. A rank whose partner has stopped must return before rank 0 blames it for the
            // delay.
            extend_timeout(0);
            let own = own.map(|ranks| (ranks, group.split_pair(ranks[0] + ranks[1] - group.rank())));
            extend_timeout(TIMEOUTS_PER_ROUND);
            // Rank 0 relays the messages that connect the other pairs, which it cannot do once its own trial has begun.
            group.barrier()?;
            let trials = own.into_iter().flat_map(|(ranks, pair)| {
                let tried = pair.map_err(Failure::from).and_then(|pair| self.try_pair(Some(&pair), transports));
                let tried = tried.unwrap_or_else(|failure| {
                    let outcome = if failure.exit == Exit::Unavailable {
                        TrialOutcome::Unavailable
                    } else {
                        TrialOutcome::Failed
                    };
                    let unreached = self.batch(&["tcp"], false).trial("tcp", outcome, failure.text());
                    Vec::from_iter((group.rank() == ranks[0]).then_some(unreached))
                });
                tried.into_iter().map(move |trial| TransportTrial { ranks, ..trial })
            });
            facts.trials.extend(group.gather(trials.collect::<Vec<_>>())?.concat());
        }
        // Keep every rank here until all have finished.
        Ok(group.barrier()?)
    }

    /// Tries MPI in this process, between rank 0 and the first rank on another node, or rank 1 if there is only one
    /// node. If MPI aborts, the job must end, because a rank may never return from it. Collective.
    pub(super) fn try_mpi(&self, group: &Group, save_partial: SavePartial) -> Result<Vec<TransportTrial>, Failure> {
        let ranks = [0, (1..group.size()).find(|&rank| !group.node(rank).is_same(group.node(0))).unwrap_or(1)];
        let mut trials = Vec::new();
        for batch in [false, true].map(|on_gpu| self.batch(&[MPI], on_gpu)) {
            let (current, so_far, save_partial) = (batch.clone(), trials.clone(), save_partial.clone());
            let save_after_failure = move |failure: &Failure| {
                let last = match signals::check() {
                    Ok(()) => current.trial(MPI, TrialOutcome::Failed, failure.text()),
                    Err(interrupted) => current.trial(MPI, TrialOutcome::Untried, interrupted.text()),
                };
                let last = TransportTrial { ranks, ..last };
                save_partial([so_far, vec![last]].concat())
            };
            let hook = ShutdownHook::new(save_after_failure.clone());
            let tried = ranks.contains(&group.rank()).then(|| run_mpi_trial(group, ranks[1] - group.rank(), &batch));
            let tried = tried.transpose().inspect_err(|failure| group.abort(false, failure.text()));
            let tried = tried.and_then(|trial| Ok(group.barrier().map(|()| trial)?));
            drop(hook);
            match tried {
                Ok(trial) => trials.extend(trial.map(|trial| TransportTrial { ranks, ..trial })),
                Err(failure) => return save_after_failure(&failure).and(Err(failure)),
            }
        }
        Ok(trials)
    }

    /// Returns the inventory of this rank, which a worker collects. If the worker fails, the inventory records the step
    /// that it was in.
    fn inventory(&self, probe: DeviceProbe) -> Result<RankFacts, Failure> {
        let command = respawn::child_command(worker_protocol::request_args("doctor", &WorkerRequest::Inventory(probe)))
            .map_err(respawn::spawn_failure)?;
        let (mut worker, mut last) = (
            Worker::start(command, self.timeout)?,
            ProbeProgress { next_step: Some("starting".into()), ..ProbeProgress::default() },
        );
        while let Some(step) = worker.recv() {
            last = step;
        }
        let worker_failure = worker.finish(last.next_step.is_none(), "early")?;
        let doing = last.next_step.unwrap_or("ending".into());
        last.devices.interrupted =
            worker_failure.map(|worker_failure| format!("while {doing}, {}", worker_failure.reason));
        Ok(inventory::rank_facts(last.devices))
    }

    fn batch(&self, transports: &[&str], on_gpu: bool) -> TrialBatch {
        let transports = transports.iter().map(|&name| name.into()).collect();
        TrialBatch { transports, on_gpu, settings: self.settings.clone(), timeout: self.timeout }
    }

    /// Tries `transports` on one pair of ranks, and returns the trials on the pair's first rank only. If a trial kills
    /// its worker, a new worker runs the remaining ones.
    fn try_pair(&self, pair: Option<&Group>, transports: Transports) -> Result<Vec<TransportTrial>, Failure> {
        pair.iter().for_each(|pair| pair.extend_timeout(self.timeout.saturating_mul(TIMEOUTS_PER_STEP)));
        // Use this rank's own path of the GDRCopy library, which may differ between nodes.
        let own = |batch: &TrialBatch| {
            let settings =
                TransportSettings { gdrcopy_library: self.settings.gdrcopy_library.clone(), ..batch.settings.clone() };
            respawn::child_command(worker_protocol::request_args(
                "doctor",
                &WorkerRequest::Trials(TrialBatch { settings, ..batch.clone() }.into()),
            ))
        };
        let supervisor = Supervisor { group: pair, command: &own, quiet: true, timeout: self.timeout };
        if let Some(pair) = pair.filter(|pair| pair.rank() > 0) {
            return supervisor.serve_with_current_timeout(pair, |_, _| false).map(|()| Vec::new());
        }
        let mut trials = Vec::new();
        for (mut left, on_gpu) in transports.into_iter().zip([false, true]) {
            while !left.is_empty() {
                let reported = self.run_batch(&supervisor, self.batch(left, on_gpu))?;
                left = &left[reported.len().min(left.len())..];
                trials.extend(reported);
            }
        }
        Ok(trials)
    }

    /// Runs `batch` in one pair of worker processes. Returns the trials that they got through, which is at least one.
    fn run_batch(
        &self,
        supervisor: &Supervisor<TrialBatch>,
        batch: TrialBatch,
    ) -> Result<Vec<TransportTrial>, Failure> {
        let mut worker = Worker::<TransportTrial>::start(supervisor.start_case(batch.clone())?, self.timeout)?;
        let mut reported: Vec<_> = iter::from_fn(|| worker.recv()).collect();
        let next = batch.transports.get(reported.len());
        let worker_failure = worker.finish(next.is_none(), "early")?;
        // If the last reported trial did not finish, it may be why the worker exited, so the next one is not blamed.
        let was_under_way =
            reported.last().is_none_or(|last| matches!(last.outcome, TrialOutcome::Works | TrialOutcome::WrongData));
        if let Some((next, WorkerFailure { unavailable, reason })) = next.zip(worker_failure).filter(|_| was_under_way)
        {
            reported.push(batch.trial(
                next,
                if unavailable { TrialOutcome::Unavailable } else { TrialOutcome::Failed },
                reason,
            ));
        }
        Ok(reported)
    }
}

/// Runs one MPI trial with `peer` in this process. Fails if MPI aborts, but not if it is unavailable.
fn run_mpi_trial(group: &Group, peer: usize, batch: &TrialBatch) -> Result<TransportTrial, Failure> {
    let (pair, mut reported) = (group.split_pair(peer)?, TransportTrial::default());
    if let Err(failure) = mpi::get() {
        return Ok(batch.trial(MPI, TrialOutcome::Unavailable, failure.text()));
    }
    let outcome = with_affinity_restored(|| batch.run(&pair, &mut |trial| reported = trial));
    outcome.err().filter(|error| !error.is_unavailable()).map_or(Ok(reported), |error| Err(Failure::from(&error)))
}

/// Returns the entry for an MPI trial that was not attempted.
pub(super) fn untried_mpi(why: &str) -> TransportTrial {
    TransportTrial {
        transport: MPI.into(),
        outcome: TrialOutcome::Untried,
        detail: why.into(),
        ..TransportTrial::default()
    }
}

/// Returns rounds of disjoint pairs. Every rank is paired with another rank on its node, and every node with another
/// node, where there is one.
fn rounds(group: &Group) -> Vec<(Vec<[usize; 2]>, Transports)> {
    let nodes = group.partition_by_node(|first, other| first.is_same(other));
    let firsts = [nodes.iter().map(|ranks| ranks[0]).collect()];
    let rounds = [(&nodes[..], INTRA_NODE), (&firsts, INTER_NODE)]
        .map(|(sets, transports)| pair_ranks(sets).map(|round| (round, transports)));
    rounds.into_iter().flatten().filter(|(round, _)| !round.is_empty()).collect()
}

/// Returns two rounds. The first pairs adjacent ranks in each set. The second pairs the last two ranks of each set of
/// odd size.
fn pair_ranks(sets: &[Vec<usize>]) -> [Vec<[usize; 2]>; 2] {
    let odd = sets.iter().filter(|set| set.len() % 2 == 1).filter_map(|set| set.last_chunk().copied());
    [sets.iter().flat_map(|set| set.as_chunks().0).copied().collect(), odd.collect()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_that_is_not_alone_in_its_set_gets_a_partner() {
        let sets = [vec![0, 1, 2, 3], vec![4], vec![5, 6, 7]];
        assert_eq!(pair_ranks(&sets), [vec![[0, 1], [2, 3], [5, 6]], vec![[6, 7]]]);
    }
}
