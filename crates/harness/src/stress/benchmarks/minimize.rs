//! Simplifies a failed trial of a benchmark, and lists the conditions without which it passes.

use ferrybench_record::text::format_thousands;

use super::schedule::Schedule;
use super::trial::{BenchmarkTrial, MAX_ROTATING_CALLS};
use crate::collective_options::Root;
use crate::error::Result;
use crate::plan::Plan;
use crate::stress::condition::Condition;

/// Returns whether a trial fails.
type Fails<'a> = &'a mut dyn FnMut(BenchmarkTrial) -> Result<bool>;

/// Returns the simplest trial that still fails, and the conditions of the failure.
pub(super) fn minimize(
    mut trial: BenchmarkTrial,
    schedule: &Schedule,
    fails: Fails,
) -> Result<(BenchmarkTrial, Vec<String>)> {
    // A rotating root may fail only because it reaches a particular rank.
    let roots = if trial.root == Root::Rotating { schedule.ranks.min(MAX_ROTATING_CALLS as usize) } else { 0 };
    for root in (0..roots).map(Root::Fixed) {
        let fixed = BenchmarkTrial { root, ..trial };
        if fails(fixed)? {
            trial = fixed;
            break;
        }
    }
    let mut conditions = Vec::new();
    // Each field is tried once. A field that the failure needs stays in the list, and is skipped from then on.
    while let Some((condition, simpler)) = simplifications(trial, schedule).into_iter().nth(conditions.len()) {
        if fails(simpler)? { trial = simpler } else { conditions.push(condition) }
    }
    let (size, condition) = smallest_size(trial, schedule, fails)?;
    Ok((BenchmarkTrial { size, ..trial }, condition.into_iter().chain(conditions).collect()))
}

/// Returns the simplifications of a trial that the benchmark can run.
fn simplifications(trial: BenchmarkTrial, schedule: &Schedule) -> Vec<(String, BenchmarkTrial)> {
    let all = schedule.adapt(BenchmarkTrial::simplest(trial.size)).map(|baseline| trial.simplifications(baseline));
    all.into_iter().flatten().filter_map(|(condition, simpler)| Some((condition, schedule.adapt(simpler)?))).collect()
}

/// Returns the smallest size at which the trial was seen to fail, and the condition on the size if there is one.
///
/// It tries the powers of two in ascending order, and then bisects below the first size that fails.
fn smallest_size(trial: BenchmarkTrial, schedule: &Schedule, fails: Fails) -> Result<(usize, Option<String>)> {
    let element = trial.datatype.bytes();
    let sized = |size| BenchmarkTrial { size, ..trial };
    let can_run = |size: &usize| schedule.adapt(sized(*size)) == Some(sized(*size));
    let least = schedule.sizes.start().max(&1).next_multiple_of(element);
    let powers = Plan::doubling_sizes(1, trial.size).filter(|&size| size > least);
    let (mut passing, mut failing) = (None, trial.size);
    for size in [least].into_iter().chain(powers).filter(|&size| size < trial.size).filter(can_run) {
        if fails(sized(size))? {
            failing = size;
            break;
        }
        passing = Some(size);
    }
    let Some(mut passing) = passing else { return Ok((failing, None)) };
    // If the next power of two passes too, the failure does not start at a threshold, and bisecting would invent one.
    let next = failing.next_power_of_two();
    if next != failing && can_run(&next) && !fails(sized(next))? {
        let [below, above] = [passing, next].map(|size| format_thousands(size as u64));
        return Ok((failing, Some(format!("not at {below} B or {above} B"))));
    }
    while failing - passing > element {
        let middle = passing + (failing - passing) / element / 2 * element;
        if fails(sized(middle))? { failing = middle } else { passing = middle }
    }
    Ok((failing, Some(Condition::Above(passing).to_string())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workloads::workloads;

    fn minimized(fails: fn(BenchmarkTrial) -> bool) -> String {
        let info = workloads().find(|info| info.name == "ireduce").unwrap();
        let schedule = Schedule { info, sizes: 0..=1 << 20, ranks: 3, is_on_gpu: true };
        let failed = "size=50004,type=mpi_float,root=rotate,in-place,tests=3,compute=gpu".parse().unwrap();
        let (trial, conditions) = minimize(failed, &schedule, &mut |trial| Ok(fails(trial))).unwrap();
        format!("{trial}: {}", conditions.join("; "))
    }

    #[test]
    fn only_the_fields_and_sizes_that_a_failure_needs_are_kept() {
        assert_eq!(minimized(|_| true), "size=1: ");
        assert_eq!(
            minimized(|trial| trial.size > 5000 && trial.in_place),
            "size=5001,in-place: only above 5,000 B; only in place"
        );
        assert_eq!(
            minimized(|trial| trial.size >= 8192 && trial.root != Root::Fixed(0) && trial.datatype.bytes() == 4),
            "size=8192,type=mpi_float,root=1: only above 8,188 B; not with rank 0 as the root; not with MPI_CHAR"
        );
        assert_eq!(minimized(|trial| !trial.size.is_power_of_two()), "size=50004: not at 32,768 B or 65,536 B");
    }
}
