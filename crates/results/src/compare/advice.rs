//! Suggests a command that repeats the inconclusive measurements of a comparison more often.

use itertools::Itertools;

use crate::benchmark::Benchmark;
use crate::matching::Pairing;
use crate::series::Series;
use crate::table::{Fact, UNKNOWN};

/// The minimum and maximum number of repeats to suggest. The maximum is the highest value that `--repeat` accepts.
const REPEATS: (usize, usize) = (5, 100);

/// Returns a command that measures the inconclusive pairings with more repeats. The user runs it once for each side.
pub(super) fn command(inconclusive: &[&Pairing]) -> Option<String> {
    let runs =
        |pairing: &&Pairing| pairing.sides.map(|side| side.map_or(0, |side| side.tables.len())).into_iter().min();
    let fewest = inconclusive.iter().filter_map(runs).min()?;
    let repeats = (if fewest < REPEATS.0 { REPEATS.0 } else { 2 * fewest }).min(REPEATS.1);
    let all = inconclusive.iter().map(|pairing| pairing.either()).collect_vec();
    // Text from a file goes into the command only if it is alphanumeric, so that a shell cannot interpret it.
    let is_plain = |word: &String| word != UNKNOWN && word.chars().all(|c| c.is_ascii_alphanumeric());
    let words = |word: fn(&Series) -> String| {
        let words = all.iter().map(|series| word(series)).unique().collect_vec();
        words.iter().all(is_plain).then(|| words.join(","))
    };
    let option =
        |name: &str, value: Option<String>| value.map(|value| format!(" --{name} {value}")).unwrap_or_default();
    let transports = option("transport", words(|series| series.fact(Fact::Transport).unwrap_or(UNKNOWN).into()));
    let first = all[0];
    let places = first.buffers.split(' ').map(String::from).filter(is_plain).map(|place| format!(" {place}")).join("");
    let is_osu = |series: &&Series| series.fact(Fact::Transport) == Some("mpi") && series.fact(Fact::Mpi).is_none();
    let launcher =
        if all.iter().any(|series| series.fact(Fact::Transport) == Some("mpi")) { "mpirun -np 2 " } else { "" };
    Some(if all.iter().all(is_osu) {
        format!("for run in $(seq {repeats}); do {launcher}osu_{}{places}; done > LOG", first.kind)
    } else if all.iter().any(|series| series.fact(Fact::TimePerSize) == Some("unlimited") || series.kind.has_pairs()) {
        let transport = option("transport", first.fact(Fact::Transport).map(String::from).filter(is_plain));
        format!("{launcher}ferry {} --repeat {repeats}{transport} --json FILE{places}", first.kind)
    } else {
        let benchmarks = Benchmark::OF_ONE_PAIR.iter().filter(|&&kind| all.iter().any(|series| series.kind == kind));
        let benchmarks = option("benchmark", Some({ benchmarks }.join(",")));
        let buffers = option("buffers", words(|series| series.buffers.replace(' ', "")));
        format!("{launcher}ferry suite --repeat {repeats}{benchmarks}{buffers}{transports} --out DIR")
    })
}
