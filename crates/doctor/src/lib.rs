//! The library behind `ferry doctor`: it finds out what works on a machine, what does not, and why.
//!
//! [`inventory`] collects the [`facts`]: the raw observations about each rank's hardware, software and limits. The
//! caller adds the trials, which are short validated transfers over each transport. Rules then turn the facts into the
//! findings of a [`Diagnosis`].
//! [`node`] derives from the same facts what `ferry suite --whole-node` reports about the hardware.
//!
//! Only `inventory` and [`bundle`] read the machine, so a facts file (the output of `ferry doctor --json`) gives the same
//! diagnosis anywhere. The file format is a stable interface, but these types are internal to the ferrybench programs.

mod bounds;
pub mod bundle;
mod differences;
pub mod facts;
mod file;
mod format;
pub mod inventory;
pub mod node;
mod print;
mod rules;
mod topology;

pub use rules::Diagnosis;
