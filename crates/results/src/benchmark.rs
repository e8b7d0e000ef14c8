//! The benchmarks, and the formula by which each turns time into its figure.

use serde::{Deserialize, Serialize};

/// What is measured.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Benchmark {
    /// Half the time of a message and its reply.
    Latency,
    /// The rate of a window of messages, with its acknowledgement.
    Bw,
    /// The rate of two windows that cross.
    Bibw,
}

impl Benchmark {
    /// The unit of its figure. A megabyte is 10^6 bytes.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Latency => "us",
            Self::Bw | Self::Bibw => "MB/s",
        }
    }

    /// The figure for an iteration that took `nanoseconds`, with `window` messages of `size` bytes.
    pub fn figure(self, size: usize, window: usize, nanoseconds: f64) -> f64 {
        let (bytes, microseconds) = (size as f64 * window as f64, nanoseconds / 1e3);
        match self {
            Self::Latency => microseconds / 2.0,
            Self::Bw => bytes / microseconds,
            Self::Bibw => 2.0 * bytes / microseconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Benchmark::*;

    #[test]
    fn figures_follow_the_osu_formulas() {
        assert_eq!(Latency.figure(8, 1, 5_000.0), 2.5);
        assert_eq!(Bw.figure(1_000_000, 64, 2e9), 32.0);
        assert_eq!(Bibw.figure(1_000_000, 64, 2e9), 64.0);
    }
}
