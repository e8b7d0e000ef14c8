//! Parses one pass criterion of `--expect`, such as `D D bw at 4 MiB at least 20 GB/s, over gdr`.

use std::ops::RangeInclusive;

use ferrybench_record::text::parse_size;
use ferrybench_record::{Benchmark, buffer_pair, patterns};

pub(super) const SYNTAX_HINT: &str =
    "write a limit as in 'D D bw at 4 MiB at least 20 GB/s, over ipc', and a remark after #";

patterns! {
    CRITERION = r"(?ix)^ (?<subject>.+?)
        \s (?:at|from) \s (?<first>[0-9][^\s:]*? (?:\s[a-z]+)??)
        (?: \s to \s (?<last>[0-9][^\s:]*? (?:\s[a-z]+)??) )?
        [,:]? \s (?: (?<floor>at\sleast|>=) | at\smost | <= ) \s? (?<value>[0-9][0-9.,]*) \s? (?<unit>[^\s,]+?)
        (?: ,? \s (?: over \s (?<path>[\w-]+) | (?<one_gpu>on \s (?:one|a\sshared|the\ssame) \s gpu) ) ){0,2} \.? $";
}

/// A bound on the latency or bandwidth of one benchmark and buffer pair, over a range of message sizes.
pub(super) struct Criterion {
    pub(super) benchmark: Benchmark,
    pub(super) buffers: String,
    pub(super) sizes: RangeInclusive<usize>,
    /// True if results must be at least `value`, and false if they must be at most `value`.
    pub(super) is_minimum: bool,
    /// The bound, in microseconds or MB/s.
    pub(super) value: f64,
    /// The transport that must have been used, if the criterion names one.
    pub(super) path: Option<String>,
    /// Whether two ranks on one GPU can meet the criterion. By default they cannot, because they measure no link.
    pub(super) allows_one_gpu: bool,
}

impl Criterion {
    /// Parses a line whose words are separated by single spaces.
    pub(super) fn parse(line: &str) -> Result<Self, String> {
        let found = CRITERION.captures(line).ok_or(SYNTAX_HINT)?;
        let subject = &found["subject"];
        let orders =
            [subject.rsplit_once(' '), subject.split_once(' ').map(|(benchmark, buffers)| (buffers, benchmark))];
        let read = |(buffers, benchmark): (&str, &str)| {
            Some((buffer_pair::parse_pair(buffers)?, benchmark.parse::<Benchmark>().ok()?))
        };
        let (buffers, benchmark) = orders.into_iter().flatten().find_map(read).ok_or(format!(
            "'{subject}' is not a pair of buffers and a benchmark (latency, bw, bibw, mbw_mr or multi_lat), as in 'D D bw'"
        ))?;

        let size = |text: &str| parse_size(&text.replace(' ', ""));
        let first = size(&found["first"])?;
        let last = found.name("last").map_or(Ok(first), |last| size(last.as_str()))?;
        if last < first {
            return Err("its sizes do not ascend".into());
        }
        let value: f64 = found["value"].parse().map_err(|_| "write its figure with a decimal point, and no comma")?;
        let (is_minimum, path) =
            (found.name("floor").is_some(), found.name("path").map(|path| path.as_str().to_lowercase()));
        let (value, allows_one_gpu) =
            (value * unit_factor(benchmark, &found["unit"])?, found.name("one_gpu").is_some());
        Ok(Self { benchmark, buffers, sizes: first..=last, is_minimum, value, path, allows_one_gpu })
    }

    /// Returns the amount by which `value` passes, which is negative if it fails. A tiny tolerance covers the rounding
    /// error of converting the bound from another unit.
    pub(super) fn margin(&self, value: f64) -> f64 {
        1e-12 * self.value + if self.is_minimum { value - self.value } else { self.value - value }
    }
}

/// Returns the factor that converts from `unit` to the benchmark's unit.
fn unit_factor(benchmark: Benchmark, unit: &str) -> Result<f64, String> {
    match (benchmark.is_latency(), unit.to_lowercase().as_str()) {
        (true, "ns") => Ok(1e-3),
        (true, "us" | "µs" | "μs") => Ok(1.0),
        (true, "ms") => Ok(1e3),
        (true, _) => Err(format!("'{unit}' is no unit of {benchmark}: use ns, us or ms")),
        (false, "gbit/s") => Ok(125.0),
        (false, "mb/s" | "gb/s" | "tb/s") if unit.contains('b') => {
            Err(format!("'{unit}' could be bits or bytes: use GB/s or Gbit/s"))
        }
        (false, "mb/s") => Ok(1.0),
        (false, "gb/s") => Ok(1e3),
        (false, "tb/s") => Ok(1e6),
        (false, "mib/s") => Ok(f64::from(1 << 20) / 1e6),
        (false, "gib/s") => Ok(f64::from(1 << 30) / 1e6),
        (false, _) => Err(format!("'{unit}' is no unit of {benchmark}: use MB/s, GB/s, TB/s, MiB/s, GiB/s or Gbit/s")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_every_spelling_of_a_criterion() {
        for line in [
            "D D bw at 4 MiB at least 20 GB/s, over gdr",
            "BW dd AT 4M >= 160Gbit/s OVER GDR.",
            "bw D D at 4194304: at least 20000 MB/s over gdr",
        ] {
            let criterion = Criterion::parse(line).unwrap();
            assert_eq!(
                (criterion.benchmark, criterion.buffers.as_str(), criterion.sizes),
                (Benchmark::Bw, "D D", 4 << 20..=4 << 20)
            );
            assert_eq!(
                (criterion.is_minimum, criterion.value, criterion.path.as_deref()),
                (true, 20_000.0, Some("gdr"))
            );
        }
        let criterion = Criterion::parse("H H latency from 1 to 1 KiB at most 1500 ns").unwrap();
        assert_eq!(
            (criterion.sizes, criterion.is_minimum, criterion.value, criterion.path),
            (1..=1024, false, 1.5, None)
        );
    }

    #[test]
    fn parse_errors_name_the_problem() {
        for (line, cause) in [
            ("bw should be fast", "write a limit as in"),
            ("bw at 4M at least 1 GB/s", "not a pair of buffers and a benchmark"),
            ("D D bw at 4 MB at least 1 GB/s", "'4MB' is not a size"),
            ("D D bw from 4M to 1K at least 1 GB/s", "do not ascend"),
            ("D D bw at 4M at least 1,500 MB/s", "no comma"),
            ("D D bw at 4M at least 100 Gb/s", "bits or bytes"),
            ("D D bw at 4M at least 5 us", "no unit of bw"),
            ("D D latency at 8 at most 5 GB/s", "no unit of latency"),
        ] {
            let error = Criterion::parse(line).err().unwrap();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }
}
