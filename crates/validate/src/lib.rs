//! Data validation: fills messages with a known pattern, checks what arrived, and classifies any corruption. This crate
//! is internal to the ferrybench programs and is not a stable interface.
//!
//! Each message lies in a slot, which is the part of a buffer that holds the message with guard bytes on both sides.
//! Before a transfer, the destination slots are poisoned: every byte is made to differ from the pattern.
#![forbid(unsafe_code)]

mod checker;
mod contents;
mod diagnosis;
mod host;
mod message_log;

pub use checker::{Mismatch, PatternChecker};
pub use contents::{ContentsChecker, Damage, DamageKind, GuardedBuffer};
pub use diagnosis::{Corruption, Diagnosis};
pub use message_log::MessageLog;
