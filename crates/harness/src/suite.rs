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

/// Adds to a record. Runs every case once, and then every case again, so that a slow spell of the machine shows as
/// noise in many results and not as a change in one. Says whether further cases could start.
///
/// `launch` is told the repeat, how many runs may follow, and the record so far. It says of a run whether it has
/// to be the last.
pub fn run(
    record: &mut Record,
    cases: &[Case],
    repeats: u32,
    mut launch: impl FnMut(&Case, u32, usize, &Record) -> Result<(Run, bool), Refusal>,
) -> bool {
    let mut live = cases.to_vec();
    for repeat in 1..=repeats {
        let mut waiting = std::mem::take(&mut live);
        while !waiting.is_empty() {
            let case = waiting.remove(0);
            let later_rounds = (repeats - repeat) as usize * (live.len() + 1 + waiting.len());
            match launch(&case, repeat, waiting.len() + later_rounds, record) {
                Ok((run, is_last)) => {
                    let has_spoilt_mpi = run.mpi.is_some() && run.has_broken();
                    record.runs.push(Run { repeat, ..run });
                    if is_last || has_spoilt_mpi {
                        return false;
                    }
                    live.push(case);
                }
                Err(refusal) if refusal.is_last => {
                    record.skipped.push(case.skip(refusal));
                    return false;
                }
                // What ran before and now cannot has broken.
                Err(refusal) if refusal.broke || repeat > 1 => {
                    record.skipped.push(case.skip(Refusal { broke: true, ..refusal }))
                }
                Err(refusal) => {
                    let alike = waiting.extract_if(.., |other| Case { benchmark: case.benchmark, ..*other } == case);
                    record
                        .skipped
                        .extend([case.clone()].into_iter().chain(alike).map(|case| case.skip(refusal.clone())));
                }
            }
        }
    }
    true
}
