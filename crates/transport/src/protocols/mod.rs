//! The parts that transports are built from.

pub(crate) mod conveyor;
pub(crate) mod direct;
pub(crate) mod inline;
pub(crate) mod pipeline;
mod ring;
pub(crate) mod router;
