//! A suite: which cases there are, in what order they run, and what is kept of each.

use ferrybench_results::Benchmark;
use ferrybench_results::record::{Record, Run, Skip};
use ferrybench_transport::{MPI, own_names};

use crate::plan::Location;

/// One sweep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    /// What is measured.
    pub benchmark: Benchmark,
    /// Where each rank keeps its buffers.
    pub buffers: [Location; 2],
    /// How the bytes move.
    pub transport: &'static str,
    /// Whether it has OSU's kind of host memory, whatever the other cases have, to stand beside MPI.
    pub is_pageable: bool,
}

/// Why a case left no run.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// Whether something broke, rather than the machine lacks something.
    pub broke: bool,
    /// In the words of the ranks.
    pub reason: String,
    /// Whether no other case could start either, which ends the suite.
    pub is_last: bool,
}

impl Case {
    /// Every combination. Whether one can run is for its ranks to find out.
    pub fn all() -> impl Iterator<Item = Self> {
        let buffers = Location::PAIRS.into_iter();
        let own = buffers.clone().flat_map(|buffers| own_names().map(move |transport| (buffers, transport, false)));
        let pageable =
            buffers.clone().filter(|buffers| buffers.contains(&Location::Host)).map(|buffers| (buffers, "auto", true));
        // An MPI that is not CUDA-aware may crash, so its host buffers come first.
        let paths = own.chain(pageable).chain(buffers.rev().map(|buffers| (buffers, MPI, false)));
        // By the memory that they need, so that what one lacks the later ones lack too.
        paths.flat_map(|(buffers, transport, is_pageable)| {
            Benchmark::OF_ONE_PAIR.map(|benchmark| Self { benchmark, buffers, transport, is_pageable })
        })
    }

    /// Such as `D H`.
    pub fn pair(&self) -> String {
        format!("{} {}", self.buffers[0], self.buffers[1])
    }

    /// As the record has it.
    pub fn skip(&self, Refusal { broke, reason, .. }: Refusal) -> Skip {
        Skip { benchmark: self.benchmark, buffers: self.pair(), transport: self.transport.into(), broke, reason }
    }
}

/// How often a suite runs each `auto` case unless `--repeat` is given. Three runs show `ferry compare` the noise.
const AUTO_REPEATS: usize = 3;

/// The runs in order, each with the number of its repeat. Repeats take turns, so that a slow period of the machine shows
/// as noise in many results and not as a change in one.
///
/// Without `repeats`, only the `auto` cases are repeated, and the other cases run between their rounds.
pub fn schedule(cases: &[Case], repeats: Option<u32>) -> Vec<(Case, u32)> {
    let is_repeated = |case: &&Case| repeats.is_some() || (case.transport == "auto" && !case.is_pageable);
    let (repeated, once): (Vec<_>, Vec<_>) = cases.iter().partition(is_repeated);
    let mut between = once.chunks(once.len().div_ceil(AUTO_REPEATS - 1).max(1));
    let round = |repeat| {
        let others = between.next().unwrap_or_default().iter().map(|&case| (case.clone(), 1));
        repeated.iter().map(move |&case| (case.clone(), repeat)).chain(others)
    };
    (1..=repeats.unwrap_or(AUTO_REPEATS as u32)).flat_map(round).collect()
}

/// Carries out a schedule, and adds to the record. Says whether further cases could start.
///
/// `launch` is told the repeat, how many runs may follow, and the record so far. It says of a run whether it has
/// to be the last.
pub fn run(
    record: &mut Record,
    mut waiting: Vec<(Case, u32)>,
    mut launch: impl FnMut(&Case, u32, usize, &Record) -> Result<(Run, bool), Refusal>,
) -> bool {
    while !waiting.is_empty() {
        let (case, repeat) = waiting.remove(0);
        match launch(&case, repeat, waiting.len(), record) {
            Ok((run, is_last)) => {
                let has_spoilt_mpi = run.mpi.is_some() && run.has_broken();
                record.runs.push(Run { repeat, ..run });
                if is_last || has_spoilt_mpi {
                    return false;
                }
            }
            Err(refusal) if refusal.is_last => {
                record.skipped.push(case.skip(refusal));
                return false;
            }
            // What ran before and now cannot has broken.
            Err(refusal) if refusal.broke || repeat > 1 => {
                waiting.retain(|(other, _)| *other != case);
                record.skipped.push(case.skip(Refusal { broke: true, ..refusal }));
            }
            // The later benchmarks of these buffers and this transport need at least as much as this one.
            Err(refusal) => {
                let is_alike = |(other, _): &mut (Case, u32)| {
                    other.benchmark >= case.benchmark && Case { benchmark: case.benchmark, ..*other } == case
                };
                let alike = waiting.extract_if(.., is_alike).filter(|&(_, repeat)| repeat == 1).map(|(case, _)| case);
                record.skipped.extend([case.clone()].into_iter().chain(alike).map(|case| case.skip(refusal.clone())));
            }
        }
    }
    true
}
