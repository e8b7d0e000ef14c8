//! Every pair of ranks: in which order they are measured, and which are measured again.

mod heartbeat;
mod schedule;
mod survey;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferrybench_results::matrix::{Cell, Matrix, Verdict};
use ferrybench_results::record::{Gpu, Rank};
use itertools::Itertools;

pub use self::survey::Survey;

/// How often a pair has to be slow to count as slow.
const MEASUREMENTS: u8 = 4;

/// A matrix that is being filled, which another thread may have to save.
pub type Shared = Arc<Mutex<Matrix>>;

/// Gets at it, whatever has happened to the thread that fills it.
pub fn lock(matrix: &Shared) -> MutexGuard<'_, Matrix> {
    matrix.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fills a matrix that has its ranks, and judges it. `measure` runs one round. If it fails, the cells so far stay.
pub fn fill<E>(
    matrix: &Shared,
    serial: bool,
    mut measure: impl FnMut(&[[usize; 2]]) -> Result<Vec<Cell>, E>,
) -> Result<(), E> {
    let ranks = lock(matrix).ranks.len();
    lock(matrix).cells.reserve_exact(ranks * (ranks - 1) / 2);
    let (alone, together) = (vec![0; ranks], needs(&lock(matrix).ranks));
    let mut texts = HashSet::new();
    for round in schedule::tournament(ranks) {
        for pairs in schedule::pack(round, if serial { &alone } else { &together }) {
            let cells = measure(&pairs)?;
            let mut matrix = lock(matrix);
            matrix.cells.extend(cells.into_iter().map(|cell| share_text(cell, &mut texts)));
            matrix.rounds += 1;
        }
    }
    lock(matrix).cells.sort_unstable_by_key(|cell| cell.ranks);
    lock(matrix).calibrate();

    for again in 1..MEASUREMENTS {
        lock(matrix).judge();
        let slow =
            lock(matrix).cells.iter().filter(|cell| cell.verdict == Verdict::Slow).map(|cell| cell.ranks).collect_vec();
        // Other pairs may be what slows them. One at a time, they must not take far longer than the matrix has.
        let is_alone = serial || (again > 1 && slow.len() <= 4 * ranks);
        for pairs in schedule::pack(slow, if is_alone { &alone } else { &together }) {
            for cell in measure(&pairs)? {
                let cells = &mut lock(matrix).cells;
                let place = cells.partition_point(|other| other.ranks < cell.ranks);
                cells[place].improve(cell);
            }
        }
    }
    let mut matrix = lock(matrix);
    matrix.complete = true;
    matrix.judge();
    Ok(())
}

/// For each rank, the first that has the same GPU, or else itself. Pairs on one GPU would measure one another.
fn needs(ranks: &[Rank]) -> Vec<usize> {
    let first_on =
        |gpu: &Gpu| ranks.iter().position(|rank| rank.gpu.as_ref().is_some_and(|other| other.uuid == gpu.uuid));
    ranks.iter().enumerate().map(|(own, rank)| rank.gpu.as_ref().and_then(first_on).unwrap_or(own)).collect()
}

fn share_text(mut cell: Cell, known: &mut HashSet<Arc<str>>) -> Cell {
    let figures = cell.figures.iter_mut().flat_map(|figures| figures.paths.iter_mut().chain([&mut figures.kind]));
    for text in figures.chain(&mut cell.reason) {
        *text = known.get(text).unwrap_or(text).clone();
        known.insert(text.clone());
    }
    cell
}
