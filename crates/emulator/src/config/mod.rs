//! The configuration of the emulated machine, which a test passes to the process under test.

pub(crate) mod faults;
pub(crate) mod gpu;
pub(crate) mod install;
pub(crate) mod machines;
pub(crate) mod nccl;
pub(crate) mod peripherals;
