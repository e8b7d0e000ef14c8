//! The protocols that transports are built from: eager, direct copy, staged pipeline and RDMA write, and a selector
//! that switches between two of them by message size.

pub(crate) mod conveyor;
pub(crate) mod copier;
pub(crate) mod direct;
pub(crate) mod inline;
pub(crate) mod pipeline;
pub(crate) mod rdma;
mod ring;
pub(crate) mod router;
