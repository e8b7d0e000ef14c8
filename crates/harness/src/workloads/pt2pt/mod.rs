//! The point-to-point (pt2pt) benchmarks, which run between pairs of ranks: latency, bandwidth, and their multi-pair
//! forms.

mod buffer_pair;
mod connected_pair;
mod iteration_barrier;
pub(crate) mod layout;
mod pt2pt_loop;
mod timed_loop;
pub(crate) mod touch;
pub(crate) mod validator;

pub(crate) use self::buffer_pair::{BufferPair, RegisteredBuffer};
pub(crate) use self::connected_pair::{ConnectedPair, SizeSpec};
pub(crate) use self::layout::BufferSizes;
