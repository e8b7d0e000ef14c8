//! RDMA connection setup: finds two HCA ports that reach each other, and describes them for the record.

mod port_discovery;
mod port_selection;
mod qp_setup;

use std::rc::Rc;

use ferrybench_bindings::verbs::{Gid, ProtectionDomain};
use ferrybench_record::NoteCode;

use self::port_selection::{PortCandidate, compatible_port_pairs};
use crate::error::{Error, Rejection, Result};
use crate::pair_setup::PairSetup;
use crate::path_info::NicInfo;
use crate::protocols::rdma::RdmaLink;
use crate::settings::TransportSettings;
use crate::transport_info::TransportInfo;

/// The most pairs of ports to try. It takes seconds to find out that a pair does not work.
const MAX_PORT_PAIRS: usize = 4;

/// The text that starts the error for a failed probe between two ports that should have worked.
pub const PROBE_FAILED_PREFIX: &str = "a trial message between";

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
    /// Selects the best pair of ports that passes a probe. Also returns the link for host buffers that the probe used,
    /// whose routes name `transport`. Collective over the pair.
    pub(crate) fn connect(
        pair: &PairSetup,
        settings: &TransportSettings,
        transport: &TransportInfo,
    ) -> Result<(Self, RdmaLink)> {
        let ports = port_discovery::usable_ports(pair.gpu, settings.nic(pair.group.rank()), settings.gid_index);
        let (candidates, hcas): (Vec<_>, Vec<_>) = pair.agree(ports)?.into_iter().unzip();
        let (candidates, mut first_failure) = (pair.allgather(candidates)?, None::<Rejection>);
        for choices in compatible_port_pairs(&candidates, settings.gid_index.is_some())
            .map_err(Error::unsupported)?
            .into_iter()
            .take(MAX_PORT_PAIRS)
        {
            let hca = &hcas[choices[pair.side()].0];
            let fabric = Self {
                domain: pair.agree(ProtectionDomain::new(hca, settings.relaxed_ordering))?,
                ends: [0, 1].map(|side| (candidates[side][choices[side].0].clone(), choices[side].1)),
                is_emulated: hca.is_emulated(),
                fallback_reason: first_failure.as_ref().map(ToString::to_string),
            };
            match Error::catch_unsupported(fabric.connect_link(pair, settings, transport, None))? {
                Ok(link) => return Ok((fabric, link)),
                Err(why) => _ = first_failure.get_or_insert(why),
            }
        }
        Err(first_failure.unwrap_or_default().into())
    }

    /// Returns the name of a hardware HCA that reaches its rank's GPU only through a PCIe root complex, if there is
    /// one.
    pub(crate) fn hca_far_from_gpu(&self) -> Option<&str> {
        self.ends.iter().find(|(end, _)| end.far_from_gpu && !end.is_software).map(|(end, _)| &*end.name)
    }

    /// Adds the ports, settings and notes to the pair's [`PathInfo`](crate::PathInfo). Call it only when it is certain
    /// that this fabric will be used.
    pub(crate) fn record_path_info(&self, pair: &mut PairSetup, settings: &TransportSettings) {
        pair.path_info.record_setting("relaxed-ordering", if settings.relaxed_ordering { "on" } else { "off" });
        let given = [
            ("gid-index", settings.gid_index),
            ("traffic-class", settings.traffic_class),
            ("service-level", settings.service_level),
        ];
        given.into_iter().for_each(|(option, value)| {
            value.into_iter().for_each(|value| pair.path_info.record_setting(option, value))
        });
        if let Some(cause) = self.fallback_reason.clone() {
            let text = format!("these are not the best adapters, because {cause}");
            pair.path_info.notes.add(NoteCode::NicFallback { cause }.info(text));
        }
        let (end, gid) = &self.ends[pair.side()];
        let mtu = self.ends[0].0.port.mtu.min(self.ends[1].0.port.mtu);
        let gigabits = end.gigabits.filter(|_| !end.is_software);
        let rate = gigabits.map(|rate| format!(", {rate} Gb/s")).unwrap_or_default();
        pair.path_info.nic = Some(NicInfo {
            name: end.name.clone(),
            details: format!("{}, MTU {mtu}{rate}", end.describe_address(*gid)),
            gigabits,
        });
        pair.path_info
            .notes
            .extend(self.is_emulated.then(|| NoteCode::Emulated.not_a_result("the RDMA adapter is emulated")));
        if let Some((end, _)) = self.ends.iter().find(|(end, _)| end.is_software) {
            pair.path_info.notes.add(
                NoteCode::SoftwareRdma
                    .info(format!("{} is RDMA in software, so this measures the kernel and not an adapter", end.name)),
            );
        }
        if pair.on_one_node() && self.ends[0].0.name == self.ends[1].0.name {
            pair.path_info.notes.add(
                NoteCode::HcaLoopback
                    .info(format!("both ranks use {}, so messages turn round inside it and cross no cable", end.name)),
            );
        }
    }
}
