//! Selects the network link, verbs or TCP, between the host memories of two ranks.

use super::tcp::Tcp;
use super::verbs;
use crate::error::{Error, Result};
use crate::link::Link;
use crate::pair::Pair;
use crate::settings::{HostLink, Settings};

/// Connects the `wanted` kind of link. By default it tries verbs and falls back to TCP. Collective over the pair.
pub(super) fn connect(
    pair: &mut Pair,
    settings: &Settings,
    wanted: Option<HostLink>,
) -> Result<(HostLink, Box<dyn Link>)> {
    if wanted == Some(HostLink::Tcp) {
        return Ok((HostLink::Tcp, Box::new(Tcp::connect(pair, settings)?)));
    }
    let obstacle = match Error::attempt(verbs::between_hosts(pair, settings))? {
        Ok(link) => return Ok((HostLink::Verbs, link)),
        Err(obstacle) if wanted.is_some() => return Err(Error::Refused(obstacle)),
        Err(obstacle) => obstacle,
    };
    let neither = |why| Error::Refused(format!("RDMA cannot be used: {obstacle}. Nor can TCP: {why}"));
    let link = Error::attempt(Tcp::connect(pair, settings))?.map_err(neither)?;
    pair.account.note(format!("this runs over TCP, because RDMA cannot be used: {obstacle}"));
    Ok((HostLink::Tcp, Box::new(link)))
}
