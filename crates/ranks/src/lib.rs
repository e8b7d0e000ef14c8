//! Who the peer is: starting the other ranks, talking to them, and never waiting for ever.
//!
//! Internal to the ferrybench programs: not a stable interface.

mod channel;
mod error;
mod group;
mod launch;
mod wait;

pub use error::{Error, Result};
pub use group::Group;
pub use wait::Wait;
