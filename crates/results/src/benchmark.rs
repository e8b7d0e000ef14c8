//! The benchmarks, and the formula by which each turns time into its figure.

use serde::{Deserialize, Serialize};

/// What is measured.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Benchmark {
    /// Half the time of a message and its reply.
    Latency,
    /// The rate of a window of messages, with its acknowledgement.
    Bw,
    /// The rate of two windows that cross.
    Bibw,
    /// The rate of windows between several pairs at once.
    MbwMr,
    /// The latency of several pairs at once.
    MultiLat,
}

impl Benchmark {
    /// Those of two ranks.
    pub const OF_ONE_PAIR: [Self; 3] = [Self::Latency, Self::Bw, Self::Bibw];

    /// The one of those that each of its pairs runs.
    pub fn of_each_pair(self) -> Self {
        match self {
            Self::MbwMr => Self::Bw,
            Self::MultiLat => Self::Latency,
            other => other,
        }
    }

    /// Whether it takes any even number of ranks.
    pub fn has_pairs(self) -> bool {
        self != self.of_each_pair()
    }

    /// Whether its figure is a time, so that less is better.
    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::Latency | Self::MultiLat)
    }

    /// How many times slower a figure is than the base's, unless one of them is 0.
    pub(crate) fn slowdown(self, base: f64, new: f64) -> Option<f64> {
        Some(if self.is_time() { new / base } else { base / new }).filter(|ratio| (1e-30..1e30).contains(ratio))
    }

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Latency => "Latency",
            Self::Bw => "Bandwidth",
            Self::Bibw => "Bidirectional bandwidth",
            Self::MbwMr => "Multi-pair bandwidth",
            Self::MultiLat => "Multi-pair latency",
        }
    }

    /// The unit of its figure. A megabyte is 10^6 bytes.
    pub fn unit(self) -> &'static str {
        if self.is_time() { "us" } else { "MB/s" }
    }

    /// One pair's figure for an iteration that took `nanoseconds`, with `window` messages of `size` bytes.
    pub fn figure(self, size: usize, window: usize, nanoseconds: f64) -> f64 {
        let (bytes, microseconds) = (size as f64 * window as f64, nanoseconds / 1e3);
        match self {
            Self::Latency | Self::MultiLat => microseconds / 2.0,
            Self::Bw | Self::MbwMr => bytes / microseconds,
            Self::Bibw => 2.0 * bytes / microseconds,
        }
    }

    /// The figure of all pairs, given each one's mean time. As in OSU, it goes by the mean of those times.
    pub fn total(self, size: usize, window: usize, nanoseconds: &[f64]) -> f64 {
        let pairs = nanoseconds.len() as f64;
        self.figure(size, window, nanoseconds.iter().sum::<f64>() / pairs)
            * if self == Self::MbwMr { pairs } else { 1.0 }
    }
}

/// Whether a number can be a latency or a bandwidth.
pub(crate) fn is_figure(value: f64) -> bool {
    value.is_sign_positive() && (value == 0.0 || (1e-15..1e15).contains(&value))
}

#[cfg(test)]
mod tests {
    use super::Benchmark::*;

    #[test]
    fn figures_follow_the_osu_formulas() {
        assert_eq!(Latency.figure(8, 1, 5_000.0), 2.5);
        assert_eq!(Bw.figure(1_000_000, 64, 2e9), 32.0);
        assert_eq!(Bibw.figure(1_000_000, 64, 2e9), 64.0);
        assert_eq!(MbwMr.total(1_000_000, 64, &[1e9, 3e9]), 64.0);
        assert_eq!(MultiLat.total(8, 1, &[4_000.0, 6_000.0]), 2.5);
    }
}
