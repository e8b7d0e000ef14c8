//! The library behind `ferry doctor`: it finds out what works on a machine, what does not, and why.
//!
//! [`inventory`] collects the [`facts`], and no other module reads the machine. A facts file therefore gives the same
//! [`Diagnosis`] anywhere. The file format is a stable interface, but these types are internal to the ferrybench
//! programs.

mod bounds;
mod differences;
pub mod facts;
mod file;
mod format;
pub mod inventory;
mod print;
mod rules;
mod topology;

pub use rules::Diagnosis;
