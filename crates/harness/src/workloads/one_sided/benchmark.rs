//! The [`Workload`] of every one-sided benchmark: sets up the library and the buffers, and measures each size in a new
//! window, as OSU does.

use ferrybench_bindings::mpi::{Datatype, World};
use ferrybench_bootstrap::Group;
use ferrybench_memory::Buffer;
use ferrybench_record::labels::{SYNCHRONIZATION, WINDOW_CREATION};
use ferrybench_record::{Note, NoteCode, RankTimes, Timing};
use ferrybench_transport::{PathInfo, RmaWindow, WindowCreation, WindowMemory, expose_with_mpi, open_mpi};
use ferrybench_validate::ContentsChecker;

use super::buffers::{Layout, Payload};
use super::definition_of;
use super::epochs::Epochs;
use super::pass::{Operations, Passes, Stage};
use super::stopwatch::Stopwatch;
use crate::error::{Error, Result};
use crate::notes;
use crate::placement::{PlacedRanks, require_gpu_memory, require_host_memory};
use crate::plan::{IterationCounts, Plan};
use crate::workload::{Description, RankResult, Summary, Workload};

/// The number of times in each `--timeout` that rank 0 shows a passive target that its loop is still running.
const HEARTBEATS_PER_TIMEOUT: u32 = 4;

struct OneSidedBenchmark<'a> {
    group: &'a Group,
    plan: &'a Plan,
    library: &'static World,
    epochs: Epochs,
    creation: WindowCreation,
    /// The memory of the windows, unless the library allocates it.
    exposed: Option<Buffer>,
    /// The allocation with the origin, result and compare buffers, if this rank is an origin.
    local: Option<Buffer>,
    checker: ContentsChecker,
    seed: u32,
    /// The number of the data that the next pass gets.
    next_data: u64,
    stage: Stage,
}

pub(super) fn create<'a>(
    placed: &'a PlacedRanks,
    plan: &'a Plan,
    seed: u32,
) -> Result<(Box<dyn Workload + 'a>, Description)> {
    let (group, gpu) = (placed.world, placed.placement.gpu.as_ref());
    let (call, traffic) = definition_of(plan.benchmark).expect("the benchmark is one-sided");
    let synchronization = plan.one_sided.synchronization;
    let (epochs, creation) = (Epochs { call, traffic, synchronization }, creation_in_effect(plan));
    placed.placement.check_requirements(group, &plan.placement)?;
    let (memory, mut path_info) = (plan.placement.memory(group), PathInfo::default());
    let library = open_mpi(group, memory, gpu, &mut path_info)?;

    let largest = layout(plan, epochs, plan.sizes().last().unwrap_or_default());
    let local_bytes = epochs.is_origin(group.rank()).then(|| largest.local_bytes());
    let bytes = largest.window_bytes() + local_bytes.unwrap_or(0);
    require_host_memory(group, &plan.placement, bytes, &plan.settings)?;
    require_gpu_memory(group, gpu, bytes)?;
    let allocate = || -> Result<_> {
        let exposed_bytes = (creation != WindowCreation::Allocate).then(|| largest.window_bytes());
        let buffer = |bytes: Option<usize>| bytes.map(|bytes| Buffer::new(memory, bytes, gpu)).transpose();
        Ok((buffer(exposed_bytes)?, buffer(local_bytes)?, ContentsChecker::new(gpu, group.rank(), group.size())?))
    };
    let (exposed, local, checker) = Error::agree(group, allocate())?;
    let (next_data, stage) = (0, Stage::Creation);
    let benchmark =
        OneSidedBenchmark { group, plan, library, epochs, creation, exposed, local, checker, seed, next_data, stage };
    // These trials refuse the run before its first row, and show whether the size of the window is the cause.
    for trial in [Layout { size: 0, ..largest }, largest] {
        benchmark.expose(trial)?.free()?;
    }

    let ranks = group.gather(placed.placement.rank.clone())?;
    let notes = path_info.notes.iter().cloned().chain(notes::shared_gpus(&ranks)).chain(own_notes(plan)).collect();
    let params = [(WINDOW_CREATION, creation.to_string()), (SYNCHRONIZATION, synchronization.to_string())];
    let params = params.map(|(key, value)| (key.into(), value)).into();
    Ok((Box::new(benchmark), Description { params, notes, path_info, ..Default::default() }))
}

/// Returns how the windows are really created. As in OSU, `allocate` needs host buffers on both ranks.
fn creation_in_effect(plan: &Plan) -> WindowCreation {
    match plan.one_sided.creation {
        WindowCreation::Allocate if plan.placement.has_gpu() => WindowCreation::Create,
        requested => requested,
    }
}

fn own_notes(plan: &Plan) -> impl Iterator<Item = Note> {
    let replaced = (creation_in_effect(plan) != plan.one_sided.creation).then(|| {
        NoteCode::Configuration
            .info("MPI_Win_allocate returns host memory, so the window is made with MPI_Win_create, as in OSU")
    });
    let managed = plan.placement.is_managed().then(|| {
        NoteCode::Configuration
            .info("MD and MH are the same here: the GPU fills managed buffers, and only MPI accesses them in the loop")
    });
    replaced.into_iter().chain(managed)
}

fn layout(plan: &Plan, epochs: Epochs, size: usize) -> Layout {
    Layout { call: epochs.call, datatype: plan.settings.datatype.unwrap_or(Datatype::Char), size, slots: plan.window }
}

impl OneSidedBenchmark<'_> {
    /// Creates the window for one message size. Collective.
    fn expose(&self, layout: Layout) -> Result<impl RmaWindow + use<>> {
        let memory = match &self.exposed {
            None => WindowMemory::Allocate,
            Some(buffer) if self.creation == WindowCreation::Dynamic => WindowMemory::Dynamic(buffer),
            Some(buffer) => WindowMemory::Create(buffer),
        };
        let advice = match (layout.size, memory) {
            (0, _) => {
                "it may have no one-sided support for this network or memory; try another -w, or another of its \
                 components (OMPI_MCA_osc in Open MPI)"
            }
            (_, WindowMemory::Allocate) => "check the free space in /dev/shm, lower -m or -W, or try -w create",
            _ => "lower -m or -W",
        };
        Ok(expose_with_mpi(self.group, self.library, memory, layout.window_bytes(), advice)?)
    }
}

impl Workload for OneSidedBenchmark<'_> {
    fn measure(&mut self, size: usize, counts: IterationCounts) -> Result<RankResult> {
        let Self { group, plan, epochs, seed, .. } = *self;
        self.stage = Stage::Creation;
        let layout = layout(plan, epochs, size);
        let mut window = self.expose(layout)?;
        let origin = self.local.as_ref().map(|local| (local, Operations::prepare(&mut window, layout, local)));
        let mut passes = Passes {
            group,
            window: &window,
            epochs,
            origin,
            checker: &self.checker,
            heartbeat: plan.timeout / HEARTBEATS_PER_TIMEOUT,
            stage: &mut self.stage,
            verification: Default::default(),
        };
        let mut payload = |swaps| {
            self.next_data += 1;
            Payload { layout, rank: group.rank(), seed, number: self.next_data - 1, swaps }
        };
        let mut stopwatch = Stopwatch::new(!plan.percentiles.is_empty());
        if plan.validation {
            let mut discarded = Stopwatch::new(false);
            for (is_timed, count, stopwatch) in
                [(false, counts.warmup, &mut discarded), (true, counts.timed, &mut stopwatch)]
            {
                for number in 1..=count {
                    *passes.stage = Stage::Iteration { number, is_timed };
                    passes.run(payload(number % 2 == 1), IterationCounts { warmup: 0, timed: 1 }, stopwatch)?;
                }
            }
        } else {
            *passes.stage = Stage::TimedLoop;
            passes.run(payload(true), counts, &mut stopwatch)?;
        }
        let verification = passes.verification;
        self.stage = Stage::Release;
        window.free()?;
        Ok(RankResult { timings: Vec::from_iter((group.rank() == 0).then(|| stopwatch.timing())), verification })
    }

    fn summarize(&self, size: usize, timings_by_rank: Vec<Vec<Timing>>) -> Summary {
        let (timing, value) = (&timings_by_rank[0][0], |time| self.epochs.value(size * self.plan.window, time));
        let percentiles = self.plan.percentiles.iter().map(|&each| (each.to_string(), timing.percentile(each, value)));
        let rank_times = RankTimes {
            groups: Vec::new(),
            iterations: timing.iterations,
            // Only rank 0 has a timer, so there are no ranks to compare.
            mean_us: Vec::new(),
            percentiles: percentiles.collect(),
            stragglers: Vec::new(),
        };
        Summary { values: vec![value(timing.mean_ns())], pairs: Vec::new(), rank_times: Some(rank_times) }
    }

    fn stage(&self) -> String {
        self.stage.to_string()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        // A library may keep the other rank's buffer mapped until that rank has freed its last window.
        Ok(self.group.barrier()?)
    }
}
