//! What works on a machine, what does not, and why.
//!
//! [`gather`] reads the machine into [`facts`], and nothing else here looks at it. So a file of facts gives the same
//! [`Diagnosis`] anywhere. Internal to the ferrybench programs: the file is a stable interface, and these types are not.

mod bounds;
mod differences;
pub mod facts;
mod file;
pub mod gather;
mod print;
mod rules;
mod topology;
mod wording;

pub use rules::Diagnosis;
