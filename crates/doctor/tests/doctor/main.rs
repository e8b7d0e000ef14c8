//! Tests the doctor's rules, report and file format on the facts of synthetic machines.

mod files;
mod machines;
mod nccl;
mod node;
mod rules;
mod troubleshooting;
