//! The protocols that transports are built from: eager, direct copy, staged pipeline, RDMA write and libfabric's tagged
//! messages, and a selector that switches between two of them by message size. `corrupting_link` wraps any link to
//! inject faults.

pub(crate) mod chunk_channel;
mod control_channel;
pub(crate) mod corrupting_link;
pub(crate) mod cpu_copy;
pub(crate) mod direct_copy;
pub(crate) mod eager_buffered;
pub(crate) mod eager_inline;
pub(crate) mod kernel_copy;
pub(crate) mod nvlink_copy;
pub(crate) mod pipeline;
pub(crate) mod rdma;
mod ring;
pub(crate) mod size_selector;
pub(crate) mod staging_copier;
pub(crate) mod tagged;
