//! Tests the doctor's rules, report and file format on the facts of synthetic machines.

mod cases;
mod causes;
mod files;
mod machines;
