//! The benchmarks' traffic patterns. Each workload owns its buffers, its timed loop and its validation.

pub(crate) mod pt2pt;

pub(crate) use self::pt2pt::layout::BufferSizes;
pub(crate) use self::pt2pt::{ConnectedPair, SizeSpec};
