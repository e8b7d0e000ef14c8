//! Merges consecutive sizes that have the same verdict into ranges, and describes each range in words.

use serde::Serialize;

use super::Verdict;
use super::outcome::Row;
use super::raw_copy::RawCopyChange;
use crate::benchmark::Benchmark;
use crate::series::median;
use crate::text;

/// Consecutive sizes with the same verdict. It is an item of `bands` in the JSON output.
#[derive(Serialize)]
pub(super) struct Band {
    first_size: usize,
    last_size: usize,
    pub(super) verdict: Verdict,
    /// How many times slower the new side is, as the median over the sizes of the range.
    pub(super) slowdown: Option<f64>,
    /// The description, such as `16 KiB to 4 MiB: 6.5 times slower`.
    pub(super) text: String,
    /// How the raw copy changed. It is present only for a regression, and only if both sides have raw copy results.
    #[serde(skip_serializing_if = "Option::is_none")]
    raw_copy: Option<RawCopyChange>,
    /// The baseline value and the new value at the size that changed most, as text.
    #[serde(skip)]
    pub(super) extreme: String,
}

/// Merges the rows of one series into ranges. `skip_reason` says why the new side has no such run, if that is known.
/// `raw_copy` takes the rows and the slowdown of a range, and returns how the raw copy changed there.
pub(super) fn of(
    kind: Benchmark,
    rows: &[Row],
    threshold: f64,
    absence: Option<&str>,
    raw_copy: impl Fn(&[Row], f64) -> Option<RawCopyChange>,
) -> Vec<Band> {
    let band = |rows: &[Row]| {
        let (first_size, last_size, verdict) = (rows[0].size, rows[rows.len() - 1].size, rows[0].verdict);
        let changes = rows.iter().filter_map(|row| Some((row, slowdown(kind, row)?)));
        let slowdown = median(changes.clone().map(|(_, slowdown)| slowdown)).filter(|_| verdict != Verdict::Failed);
        let finding = match (verdict, slowdown) {
            (Verdict::Failed, _) => "wrong data arrived".into(),
            (Verdict::Missing, _) if rows[0].base.is_none() => {
                "the base did not finish, and has no figure to compare with; measure it again".into()
            }
            (Verdict::Inconclusive, _) if rows[0].base.is_none() => "the base's run broke before this".into(),
            (Verdict::Inconclusive, _) if rows[0].has_outlier => {
                "a new run is far slower than the other repeats".into()
            }
            (Verdict::Missing, _) if rows.iter().all(|row| row.new.is_some()) => {
                "a new run broke off before this".into()
            }
            (Verdict::Missing, _) => {
                format!("only in the base{}", absence.map(|why| format!(" ({why})")).unwrap_or_default())
            }
            (Verdict::New, _) => "not in the base".into(),
            (Verdict::Ok, _) => "no regression".into(),
            (Verdict::Inconclusive, _) if slowdown.is_none_or(|times| times <= 1.0 + threshold) => {
                "noise could hide a regression".into()
            }
            (Verdict::Inconclusive, Some(slowdown)) => {
                format!("{}, but that may be noise", change(kind, slowdown))
            }
            (_, Some(slowdown)) => change(kind, slowdown),
            (_, None) => "a figure of zero on one side".into(),
        };
        let extreme = changes.max_by(|first, second| first.1.ln().abs().total_cmp(&second.1.ln().abs()));
        let extreme = extreme.filter(|_| !matches!(verdict, Verdict::Ok | Verdict::Failed)).and_then(|(row, _)| {
            Some(format!(
                "{}: {} to {}",
                text::size(row.size),
                text::figure(kind, row.base?),
                text::figure(kind, row.new?)
            ))
        });
        let raw_copy = slowdown.filter(|_| verdict == Verdict::Regression).and_then(|times| raw_copy(rows, times));
        let cause = raw_copy.map_or(String::new(), |raw| match raw.slowed_too {
            true => format!(
                "; the raw copy slowed too ({}), so suspect the hardware or other load",
                change(kind, raw.slowdown)
            ),
            false => {
                format!("; the raw copy did not slow with it ({}), so suspect the software", change(kind, raw.slowdown))
            }
        });
        let text = format!("{}: {finding}{cause}", text::sizes(first_size, last_size));
        Band { first_size, last_size, verdict, slowdown, text, raw_copy, extreme: extreme.unwrap_or_default() }
    };
    let key = |row: &Row| (row.verdict, row.base.is_some(), row.verdict == Verdict::Inconclusive && row.has_outlier);
    rows.chunk_by(|first, second| key(first) == key(second)).map(band).collect()
}

fn slowdown(kind: Benchmark, row: &Row) -> Option<f64> {
    kind.slowdown(row.base?, row.new?)
}

/// Formats a slowdown or a speedup: as a factor if it is about two or more, and otherwise as a percentage of the
/// baseline value.
fn change(kind: Benchmark, slowdown: f64) -> String {
    let (factor, word) = if slowdown >= 1.0 { (slowdown, "slower") } else { (1.0 / slowdown, "faster") };
    let percent = 100.0 * (if kind.is_time() { slowdown } else { 1.0 / slowdown } - 1.0).abs();
    match factor {
        9.95.. => format!("{factor:.0} times {word}"),
        1.95.. => format!("{factor:.1} times {word}"),
        _ => format!("{percent:.*}% {word}", usize::from(percent < 9.95)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_change_is_a_percentage_of_the_baseline() {
        assert_eq!(
            [1.25, 1.062, 0.8, 6.5].map(|times| change(Benchmark::Latency, times)),
            ["25% slower", "6.2% slower", "20% faster", "6.5 times slower"]
        );
        assert_eq!(
            [1.25, 0.8, 0.01].map(|times| change(Benchmark::Bw, times)),
            ["20% slower", "25% faster", "100 times faster"]
        );
    }
}
