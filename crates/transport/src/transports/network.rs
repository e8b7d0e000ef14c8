//! Selects the network link, verbs or TCP, between the host memories of two ranks.

use ferrybench_record::NoteCode;

use super::tcp::TcpLink;
use super::verbs;
use crate::error::{Error, Rejection, Result};
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::settings::{HostLink, TransportSettings};

/// Connects the `wanted` kind of link. By default it tries verbs and falls back to TCP. Collective over the pair.
pub(super) fn connect(
    pair: &mut PairSetup,
    settings: &TransportSettings,
    wanted: Option<HostLink>,
) -> Result<(HostLink, Box<dyn Link>)> {
    if wanted == Some(HostLink::Tcp) {
        return Ok((HostLink::Tcp, Box::new(TcpLink::connect(pair, settings)?)));
    }
    let no_rdma_reason = match Error::catch_unsupported(verbs::connect_host_link(pair, settings))? {
        Ok(link) => return Ok((HostLink::Verbs, link)),
        Err(no_rdma_reason) if wanted.is_some() => return Err(no_rdma_reason.into()),
        Err(no_rdma_reason) => no_rdma_reason,
    };
    let neither = |why| Rejection {
        reason: format!("RDMA cannot be used: {no_rdma_reason}. Nor can TCP: {why}"),
        cause: no_rdma_reason.cause,
    };
    let link = Error::catch_unsupported(TcpLink::connect(pair, settings))?.map_err(neither)?;
    pair.path_info
        .notes
        .add(NoteCode::PathFallback.info(format!("this runs over TCP, because RDMA cannot be used: {no_rdma_reason}")));
    Ok((HostLink::Tcp, Box::new(link)))
}
