//! Collects the data that `ferry doctor` diagnoses, its *facts*: first the inventory of every rank's devices, then a
//! *trial* (a short test transfer) of each transport between pairs of ranks, and one of NCCL on all of them. Except for
//! MPI, these run in worker processes, so that a crash or hang can be reported.

use std::sync::Arc;
use std::time::Duration;

use ferrybench_bootstrap::Group;
use ferrybench_doctor::facts::{Facts, NcclTrial, RankFacts, TransportTrial, TrialOutcome};
use ferrybench_doctor::inventory::{self, DeviceProbe, ProbeProgress};
use ferrybench_memory::MemoryKind;
use ferrybench_record::PathKind;
use ferrybench_system::with_affinity_restored;
use ferrybench_transport::{AUTO, MPI, TCP, TransportInfo, TransportSettings};
use itertools::Itertools;

use super::nccl_trial::{self, NcclTrialRequest};
use super::trials::TrialBatch;
use super::worker::WorkerRequest;
use crate::child::{Supervisor, event, respawn};
use crate::run::mpi;
use crate::shutdown::{Failure, ShutdownHook, signals};

/// How much longer ranks wait for each other during the inventory or while a worker runs, in multiples of the timeout.
const TIMEOUTS_PER_STEP: u32 = 5;
/// The same while they collect the rest of a bundle, which takes one worker for each of four libraries.
const TIMEOUTS_FOR_BUNDLE: u32 = 10;

/// A function that prints and saves the facts so far when MPI hangs or aborts.
type SavePartial = Arc<dyn Fn(&Facts) -> Result<(), Failure> + Send + Sync>;

/// Runs the inventory and the transport trials.
pub(super) struct ProbeRunner {
    pub(super) settings: TransportSettings,
    /// How long one step may go without progress.
    pub(super) timeout: Duration,
    /// The same for NCCL, which takes longer to initialize.
    pub(super) nccl_timeout: Duration,
}

/// What joins the two ranks of a pair.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    OneNode,
    NvlinkDomain,
    Network,
}

impl ProbeRunner {
    /// Collects the facts when no launcher started this process. Each worker starts its own second rank.
    pub(super) fn collect_alone(&self, facts: &mut Facts) -> Result<(), Failure> {
        (facts.ranks, facts.trials) = (vec![self.inventory(0, false)?], self.try_pair(None, Reach::OneNode)?);
        facts.trials.push(untried_mpi("it needs a launcher: mpirun -np 2 ferry doctor"));
        facts.nccl_trial = self.try_nccl(None, facts)?;
        Ok(())
    }

    /// Collects the facts of all ranks. Rank 0's `facts` grow with each step, so they are usable after a failure.
    /// `after_inventory` runs before the first trial, and may be collective too. Collective.
    pub(super) fn collect_in_group(
        &self,
        group: &Group,
        facts: &mut Facts,
        after_inventory: impl FnOnce(&Facts) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        // The other ranks wait twice as long as rank 0, because only rank 0 knows which rank is late.
        let extend_timeout =
            |timeouts: u32| group.extend_timeout(self.timeout.saturating_mul(timeouts << u32::from(group.rank() > 0)));
        extend_timeout(TIMEOUTS_PER_STEP);
        facts.ranks = group.gather(self.inventory(group.local_rank(), true)?)?;
        extend_timeout(TIMEOUTS_FOR_BUNDLE);
        after_inventory(facts)?;
        extend_timeout(TIMEOUTS_PER_STEP);
        let domains =
            group.broadcast(facts.ranks.iter().map(|rank| rank.nvlink_domain().map(String::from)).collect_vec())?;
        for (round, between_nodes) in rounds(group) {
            group.barrier()?;
            let own = round.into_iter().find(|pair| pair.contains(&group.rank()));
            // Do not extend the timeout while the pairs connect. A rank whose partner has stopped must give up before
            // rank 0 times out waiting for that rank and blames it for the delay.
            extend_timeout(0);
            let own = own.map(|ranks| (ranks, group.split_pair(ranks[0] + ranks[1] - group.rank())));
            // A round may take two timeouts for each transport, plus a margin.
            extend_timeout(2 * TransportInfo::builtin().count() as u32 + 2);
            // Rank 0 relays the messages that connect the other pairs, which it cannot do once its own trial has begun.
            group.barrier()?;
            let mut trials = Vec::new();
            if let Some((ranks, pair)) = own {
                let reach = match ranks.map(|rank| &domains[rank]) {
                    _ if !between_nodes => Reach::OneNode,
                    [first @ Some(_), second] if first == second => Reach::NvlinkDomain,
                    _ => Reach::Network,
                };
                let tried = pair.map_err(Failure::from).and_then(|pair| self.try_pair(Some(&pair), reach));
                let unreached = |failure| self.batch(&[TCP], false).failed_trial(TCP, &failure);
                let tried = tried.unwrap_or_else(|failure| vec![unreached(failure)]);
                let tried = tried.into_iter().filter(|_| group.rank() == ranks[0]);
                trials.extend(tried.map(|trial| TransportTrial { ranks, ..trial }));
            }
            facts.trials.extend(group.gather(trials)?.concat());
        }
        facts.nccl_trial = self.try_nccl(Some(group), facts)?;
        // Keep every rank here until all have finished.
        Ok(group.barrier()?)
    }

    /// Tries NCCL in one worker for each rank. Only rank 0 gets a result, and only if some rank has NCCL. Collective.
    fn try_nccl(&self, group: Option<&Group>, facts: &Facts) -> Result<Option<NcclTrial>, Failure> {
        let (library, timeout) = (&self.settings.nccl_library, self.nccl_timeout);
        let request = WorkerRequest::Nccl(NcclTrialRequest { library: library.clone(), timeout });
        // The case is not `()`, whose JSON is that of the end of the cases.
        let command = &|_: &bool| respawn::child_command(event::request_args("doctor", &request));
        let supervisor = Supervisor { group, partner: None, command, quiet: true, timeout };
        if let Some(group) = group {
            group.extend_timeout(timeout.saturating_mul(TIMEOUTS_PER_STEP));
            if group.rank() > 0 {
                return supervisor.serve(group, |_, _| false).map(|()| None);
            }
        }
        if facts.ranks.iter().all(|rank| rank.devices.nccl.is_none()) {
            return Ok(None);
        } else if let Some(why) = facts.why_nccl_is_untestable() {
            return Ok(Some(nccl_trial::unfinished(TrialOutcome::Untried, why.into())));
        }
        let mut reported = None;
        let outcome = supervisor.run_worker(true, |trial| reported = Some(trial))?;
        let failed = outcome.failure(reported.is_some(), "early")?.map(|failure| {
            let outcome = if failure.is_unavailable() { TrialOutcome::Unavailable } else { TrialOutcome::Failed };
            nccl_trial::unfinished(outcome, failure.text())
        });
        Ok(reported.or(failed))
    }

    /// Tries MPI in this process, between rank 0 and the first rank on another node, or rank 1 if there is only one
    /// node. If MPI aborts, the job must end, because a rank may never return from it. Collective.
    pub(super) fn try_mpi(&self, group: &Group, facts: &mut Facts, save: SavePartial) -> Result<(), Failure> {
        let ranks = [0, group.partner_of_root()];
        for batch in [false, true].map(|on_gpu| self.batch(&[MPI], on_gpu)) {
            let (current, mut so_far, save) = (batch.clone(), facts.clone(), save.clone());
            let mut save_after_failure = move |failure: &Failure| {
                let interrupted = signals::check().err();
                let outcome = if interrupted.is_some() { TrialOutcome::Untried } else { TrialOutcome::Failed };
                let last = current.trial(MPI, outcome, interrupted.as_ref().unwrap_or(failure).text());
                so_far.trials.push(TransportTrial { ranks, ..last });
                save(&so_far)
            };
            let hook = ShutdownHook::new(save_after_failure.clone());
            let tried = ranks.contains(&group.rank()).then(|| run_mpi_trial(group, ranks[1] - group.rank(), &batch));
            let tried = tried.transpose().map_err(|failure| failure.abort(group));
            let tried = tried.and_then(|trial| Ok(group.barrier().map(|()| trial)?));
            drop(hook);
            let trial = tried.or_else(|failure| save_after_failure(&failure).and(Err(failure)))?;
            facts.trials.extend(trial.map(|trial| TransportTrial { ranks, ..trial }));
        }
        Ok(())
    }

    /// Returns the inventory of this rank, which a worker collects. If the worker fails, the inventory records the step
    /// that it was in.
    pub(super) fn inventory(&self, local_rank: usize, has_other_ranks: bool) -> Result<RankFacts, Failure> {
        let probe = DeviceProbe::new(local_rank, has_other_ranks, self.settings.nccl_library.clone());
        let command = &|request: &WorkerRequest| respawn::child_command(event::request_args("doctor", request));
        let supervisor = Supervisor { group: None, partner: None, command, quiet: true, timeout: self.timeout };
        let mut last = ProbeProgress { next_step: Some("starting".into()), ..ProbeProgress::default() };
        let outcome = supervisor.run_worker(WorkerRequest::Inventory(probe), |step| last = step)?;
        let failure = outcome.failure(last.next_step.is_none(), "early")?;
        let doing = last.next_step.unwrap_or("ending".into());
        last.devices.interrupted = failure.map(|failure| format!("while {doing}, {}", failure.text()));
        Ok(inventory::rank_facts(last.devices))
    }

    fn batch(&self, transports: &[&str], on_gpu: bool) -> TrialBatch {
        let transports = transports.iter().map(|&name| name.into()).collect();
        TrialBatch { transports, on_gpu, settings: self.settings.clone(), timeout: self.timeout }
    }

    /// Tries the built-in transports on one pair of ranks, and returns the trials on the pair's first rank only. If a
    /// trial kills its worker, a new worker runs the remaining ones.
    fn try_pair(&self, pair: Option<&Group>, reach: Reach) -> Result<Vec<TransportTrial>, Failure> {
        // Use this rank's own path of the GDRCopy library, which may differ between nodes.
        let command = &|batch: &TrialBatch| {
            let mut own = Box::new(batch.clone());
            own.settings.gdrcopy_library = self.settings.gdrcopy_library.clone();
            respawn::child_command(event::request_args("doctor", &WorkerRequest::Trials(own)))
        };
        let supervisor = Supervisor { group: pair, partner: None, command, quiet: true, timeout: self.timeout };
        if let Some(pair) = pair {
            pair.extend_timeout(self.timeout.saturating_mul(TIMEOUTS_PER_STEP));
            if pair.rank() > 0 {
                return supervisor.serve(pair, |_, _| false).map(|()| Vec::new());
            }
        }
        let mut trials = Vec::new();
        for on_gpu in [false, true] {
            let (transports, first) = (transports_to_try(on_gpu, reach), trials.len());
            while let Some(left @ [_, ..]) = transports.get(trials.len() - first..) {
                trials.extend(run_batch(&supervisor, &self.batch(left, on_gpu))?);
            }
        }
        Ok(trials)
    }
}

/// Returns the transports to try on host or device buffers. RDMA comes last, because a broken HCA can hang a worker.
fn transports_to_try(on_gpu: bool, reach: Reach) -> Vec<&'static str> {
    let memory = [if on_gpu { MemoryKind::Device } else { MemoryKind::Pinned }; 2];
    let reaching = TransportInfo::builtin().filter(|info| match reach {
        Reach::OneNode => true,
        Reach::NvlinkDomain => info.inter_node || info.kind == PathKind::GpuCopy,
        Reach::Network => info.inter_node,
    });
    let usable = reaching.filter(|info| info.name != AUTO && (info.serves)(memory));
    usable.sorted_by_key(|info| info.kind == PathKind::Rdma).map(|info| info.name).collect()
}

/// Runs `batch` in one pair of worker processes. Returns the results of the trials that they attempted, of which there
/// is at least one.
fn run_batch(supervisor: &Supervisor<TrialBatch>, batch: &TrialBatch) -> Result<Vec<TransportTrial>, Failure> {
    let mut reported = Vec::<TransportTrial>::new();
    let outcome = supervisor.run_worker(batch.clone(), |trial| reported.push(trial))?;
    let next = batch.transports.get(reported.len());
    // Blame the worker's failure on the next transport only if the previous trial ran to its end. Otherwise that trial
    // may be why the worker exited.
    if let Some((next, failure)) = next.zip(outcome.failure(next.is_none(), "early")?)
        && reported.last().is_none_or(|last| matches!(last.outcome, TrialOutcome::Works | TrialOutcome::WrongData))
    {
        reported.push(batch.failed_trial(next, &failure));
    }
    Ok(reported)
}

/// Runs one MPI trial with `peer` in this process. Fails if MPI aborts, but not if it is unavailable.
fn run_mpi_trial(group: &Group, peer: usize, batch: &TrialBatch) -> Result<TransportTrial, Failure> {
    let (pair, mut reported) = (group.split_pair(peer)?, TransportTrial::default());
    if let Err(failure) = mpi::get() {
        return Ok(batch.failed_trial(MPI, &failure));
    }
    let outcome = with_affinity_restored(|| batch.run(&pair, &mut |trial| reported = trial));
    outcome.err().filter(|error| !error.is_unavailable()).map_or(Ok(reported), |error| Err(Failure::from(&error)))
}

/// Returns the entry for an MPI trial that was not attempted.
pub(super) fn untried_mpi(why: &str) -> TransportTrial {
    TransportTrial { transport: MPI.into(), outcome: TrialOutcome::Untried, detail: why.into(), ..Default::default() }
}

/// Returns rounds of disjoint pairs. Every rank is paired with another rank on its node, and every node with another
/// node, where there is one. The flag is true for a round between nodes.
fn rounds(group: &Group) -> Vec<(Vec<[usize; 2]>, bool)> {
    let nodes = group.partition_by_node(|first, other| first.is_same(other));
    let firsts = [nodes.iter().map(|ranks| ranks[0]).collect()];
    let rounds = [pair_ranks(&nodes).map(|round| (round, false)), pair_ranks(&firsts).map(|round| (round, true))];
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
