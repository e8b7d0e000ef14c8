//! RDMA connection setup: finds two HCA ports that reach each other, and describes them for the JSON result file.

mod port_discovery;
mod port_selection;
mod qp_setup;

use std::rc::Rc;

use ferrybench_bindings::verbs::{Gid, ProtectionDomain};
use ferrybench_record::{CauseCode, NoteCode};

use self::port_selection::{PortCandidate, compatible_port_pairs};
use crate::error::{Error, Rejection, Result};
use crate::pair_setup::PairSetup;
use crate::path_info::NicInfo;
use crate::protocols::rdma::RdmaLink;
use crate::transport_info::TransportInfo;

/// The most pairs of ports to try. It takes seconds to find out that a pair does not work.
const MAX_PORT_PAIRS: usize = 4;

/// Two HCA ports that are known to reach each other, and this rank's protection domain on its port.
pub(crate) struct Fabric {
    domain: Rc<ProtectionDomain>,
    /// Each rank's port and GID, with the lower rank's first.
    ends: [(PortCandidate, Option<Gid>); 2],
    is_emulated: bool,
    /// The reason why the preferred pair of ports failed, if it did.
    fallback_reason: Option<String>,
}

impl Fabric {
    /// Selects the best pair of ports over which a probe message gets through. Also returns the connected link that
    /// carried the probe, which is ready for host buffers and reports `transport` as its transport. Collective over the
    /// pair.
    pub(crate) fn connect(pair: &PairSetup, transport: &TransportInfo) -> Result<(Self, RdmaLink)> {
        let ports = port_discovery::usable_ports(pair.gpu, pair.nic(), pair.settings.gid_index);
        let (candidates, hcas): (Vec<_>, Vec<_>) = pair.agree(ports)?.into_iter().unzip();
        let candidates = pair.allgather(candidates)?;
        let port_pairs = compatible_port_pairs(&candidates, pair.settings.gid_index.is_some())
            .map_err(|reason| Error::reject(CauseCode::Unavailable, reason))?;
        let mut first_failure: Option<Rejection> = None;
        for choices in port_pairs.into_iter().take(MAX_PORT_PAIRS) {
            let hca = &hcas[choices[pair.side()].0];
            let fabric = Self {
                domain: pair.agree(ProtectionDomain::new(hca, pair.settings.relaxed_ordering))?,
                ends: [0, 1].map(|side| (candidates[side][choices[side].0].clone(), choices[side].1)),
                is_emulated: hca.is_emulated(),
                fallback_reason: first_failure.as_ref().map(ToString::to_string),
            };
            match fabric.link(pair, transport, None) {
                Err(Error::Unsupported(rejection)) => first_failure = first_failure.or(Some(rejection)),
                link => return Ok((fabric, link?)),
            }
        }
        Err(Error::Unsupported(first_failure.expect("there is at least one pair of ports")))
    }

    /// Returns the name of a hardware HCA that reaches its rank's GPU only through a PCIe root complex, if there is
    /// one.
    pub(crate) fn hca_far_from_gpu(&self) -> Option<&str> {
        self.ends.iter().find(|(end, _)| end.far_from_gpu && !end.is_software).map(|(end, _)| &*end.name)
    }

    /// Adds the ports, settings and notes to the pair's [`PathInfo`](crate::PathInfo). Call it only when it is certain
    /// that this fabric will be used.
    pub(crate) fn record_path_info(&self, pair: &mut PairSetup) {
        let settings = pair.settings;
        pair.record_setting("relaxed-ordering", if settings.relaxed_ordering { "on" } else { "off" });
        let given = [settings.gid_index, settings.traffic_class, settings.service_level];
        for (option, value) in ["gid-index", "traffic-class", "service-level"].into_iter().zip(given) {
            if let Some(value) = value {
                pair.record_setting(option, value);
            }
        }
        if let Some(cause) = &self.fallback_reason {
            let text = format!("the preferred HCAs are not used, because {cause}");
            pair.note(NoteCode::NicFallback { cause: cause.clone() }, text);
        }
        let ([(first, _), (second, _)], (end, gid)) = (&self.ends, &self.ends[pair.side()]);
        let gigabits = end.gigabits.filter(|_| !end.is_software);
        let rate = gigabits.map(|rate| format!(", {rate} Gb/s")).unwrap_or_default();
        let details = format!("{}, MTU {}{rate}", end.describe_address(*gid), first.port.mtu.min(second.port.mtu));
        pair.path_info.nic = Some(NicInfo { name: end.name.clone(), details, gigabits });
        if self.is_emulated {
            pair.path_info.notes.add(NoteCode::Emulated.not_a_result("the HCA is emulated"));
        }
        if let Some(end) = [first, second].into_iter().find(|end| end.is_software) {
            let text =
                format!("{} is a software RDMA device, so this measures the Linux kernel and not an HCA", end.name);
            pair.note(NoteCode::SoftwareRdma, text);
        }
        if pair.on_one_node() && first.name == second.name {
            let text = format!("both ranks use {}, so messages loop back inside the HCA and cross no cable", end.name);
            pair.note(NoteCode::HcaLoopback, text);
        }
    }
}
