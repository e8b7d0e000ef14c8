//! Measures every pair of ranks for `ferry matrix`: schedules the rounds, and remeasures the pairs that look slow.
//!
//! A cell of the matrix holds the results of one pair of ranks. A round is a set of pairs that are measured at the same
//! time.

mod cpu_wait;
mod heartbeat;
mod runner;
mod schedule;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferrybench_record::matrix::{Matrix, MatrixCell, PairVerdict};
use ferrybench_record::{GpuRecord, RankRecord};

pub use self::runner::MatrixRunner;

/// The number of measurements in which a pair must be slow before it is reported as slow.
const MEASUREMENTS: u8 = 4;
/// The most pairs for each rank that are remeasured one at a time. More would take far longer than the matrix itself.
const MAX_SERIAL_PAIRS_PER_RANK: usize = 4;

/// A matrix that is being filled. It is shared so that another thread can save it if the run is interrupted.
pub type SharedMatrix = Arc<Mutex<Matrix>>;

/// Locks `mutex` even if a thread has panicked while holding it, so that the results can still be saved.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Measures and judges all pairs of a matrix whose ranks are already set. With `serial`, one pair runs at a time.
///
/// `measure` runs one round. If it fails, the cells measured so far stay in the matrix.
pub fn fill<E>(
    matrix: &SharedMatrix,
    serial: bool,
    mut measure: impl FnMut(&[[usize; 2]]) -> Result<Vec<MatrixCell>, E>,
) -> Result<(), E> {
    let ranks = lock(matrix).ranks.len();
    lock(matrix).cells.reserve_exact(ranks * (ranks - 1) / 2);
    let (alone, together) = (vec![0; ranks], exclusive_resources(&lock(matrix).ranks));
    let mut texts = HashSet::new();
    for round in schedule::round_robin(ranks) {
        for pairs in schedule::pack(round, if serial { &alone } else { &together }) {
            let cells = measure(&pairs)?;
            let mut matrix = lock(matrix);
            matrix.cells.extend(cells.into_iter().map(|cell| intern_strings(cell, &mut texts)));
            matrix.rounds += 1;
        }
    }
    lock(matrix).cells.sort_unstable_by_key(|cell| cell.ranks);
    lock(matrix).compute_typical_values();

    let mut remeasure = |pairs, resources: &[usize]| {
        for pairs in schedule::pack(pairs, resources) {
            for cell in measure(&pairs)? {
                let cells = &mut lock(matrix).cells;
                let place = cells.partition_point(|other| other.ranks < cell.ranks);
                cells[place].merge_best(cell);
            }
        }
        Ok(())
    };
    let max_serial_pairs = MAX_SERIAL_PAIRS_PER_RANK * ranks;

    // Concurrent pairs that share CPUs delay each other, and typical values that include this delay hide slow links.
    let delayed = lock(matrix).pairs_with_delayed_typical_values();
    if delayed.len() <= max_serial_pairs {
        remeasure(delayed, &alone)?;
        lock(matrix).compute_typical_values();
    }
    for retry in 1..MEASUREMENTS {
        lock(matrix).assign_verdicts();
        let pairs = pairs_to_retry(&lock(matrix));
        // Concurrent pairs may be the cause, so later retries run one pair at a time.
        let is_alone = serial || (retry > 1 && pairs.len() <= max_serial_pairs);
        remeasure(pairs, if is_alone { &alone } else { &together })?;
    }
    let mut matrix = lock(matrix);
    matrix.complete = true;
    matrix.assign_verdicts();
    Ok(())
}

/// Returns the pairs that look slow, and the other inconclusive pairs if there are few. If there are many, the CPUs are
/// busy, and another measurement would not settle them.
fn pairs_to_retry(matrix: &Matrix) -> Vec<[usize; 2]> {
    let are_few = matrix.count_pairs(PairVerdict::Inconclusive) <= matrix.ranks.len();
    let is_due = |cell: &&MatrixCell| matrix.looks_slow(cell) || (are_few && cell.verdict == PairVerdict::Inconclusive);
    matrix.cells.iter().filter(is_due).map(|cell| cell.ranks).collect()
}

/// Returns the resource that each rank needs exclusively: the first rank with the same GPU, or else the rank itself.
/// Pairs on one GPU would disturb each other, so they must not run in the same round.
fn exclusive_resources(ranks: &[RankRecord]) -> Vec<usize> {
    let first_on =
        |gpu: &GpuRecord| ranks.iter().position(|rank| rank.gpu.as_ref().is_some_and(|other| other.uuid == gpu.uuid));
    ranks.iter().enumerate().map(|(own, rank)| rank.gpu.as_ref().and_then(first_on).unwrap_or(own)).collect()
}

/// Replaces the cell's strings with shared copies from `known`, which saves memory in a large matrix.
fn intern_strings(mut cell: MatrixCell, known: &mut HashSet<Arc<str>>) -> MatrixCell {
    let values = cell.values.iter_mut().flat_map(|values| values.paths.iter_mut().chain([&mut values.pair_class]));
    for text in values.chain(&mut cell.reason) {
        *text = known.get(text).unwrap_or(text).clone();
        known.insert(text.clone());
    }
    cell
}
