//! RDMA connection setup: finds two HCA ports that reach each other, and describes them for the record.

mod choice;
mod links;
mod survey;

use std::rc::Rc;

use ferrybench_memory::verbs::{Domain, Gid};

use self::choice::{Candidate, choose};
use crate::account::Adapter;
use crate::error::{Error, Result};
use crate::pair::Pair;
use crate::protocols::rdma::Rdma;
use crate::settings::Settings;

/// The most pairs of ports to try. It takes seconds to find out that a pair does not work.
const TRIES: usize = 4;

/// The text that starts the error for a failed probe between two ports that should have worked.
pub const LOST_MESSAGE: &str = "a trial message between";
/// The text that starts the note about a fallback from the preferred HCAs. The reason follows it.
pub const DETOUR: &str = "these are not the best adapters, because ";

/// Two HCA ports that are known to reach each other, and this rank's protection domain on its port.
pub(crate) struct Fabric {
    domain: Rc<Domain>,
    /// Each rank's port and GID, with the lower rank's first.
    ends: [(Candidate, Option<Gid>); 2],
    is_stand_in: bool,
    /// The reason why the preferred pair of ports failed, if it did.
    detour: Option<String>,
}

impl Fabric {
    /// Selects the best pair of ports that passes a probe. Also returns the link for host buffers that the probe used.
    /// Collective over the pair.
    pub(crate) fn connect(pair: &Pair, settings: &Settings) -> Result<(Self, Rdma)> {
        let ports = survey::survey(pair.gpu, settings.nic(pair.group.rank()), settings.gid_index);
        let (candidates, adapters): (Vec<_>, Vec<_>) = pair.agree(ports)?.into_iter().unzip();
        let (candidates, mut first_failure) = (pair.gather(candidates)?, None);
        for choices in
            choose(&candidates, settings.gid_index.is_some()).map_err(Error::Refused)?.into_iter().take(TRIES)
        {
            let adapter = &adapters[choices[pair.side()].0];
            let fabric = Self {
                domain: pair.agree(Domain::new(adapter, settings.relaxed_ordering))?,
                ends: [0, 1].map(|side| (candidates[side][choices[side].0].clone(), choices[side].1)),
                is_stand_in: adapter.is_stand_in(),
                detour: first_failure.clone(),
            };
            match Error::attempt(fabric.link(pair, settings, "verbs", None))? {
                Ok(link) => return Ok((fabric, link)),
                Err(why) => _ = first_failure.get_or_insert(why),
            }
        }
        Err(Error::Refused(first_failure.unwrap_or_default()))
    }

    /// Returns the name of a hardware HCA that reaches its rank's GPU only through a PCIe root complex, if there is
    /// one.
    pub(crate) fn far_from_gpu(&self) -> Option<&str> {
        self.ends.iter().find(|(end, _)| end.far_from_gpu && !end.software).map(|(end, _)| &*end.name)
    }

    /// Adds the ports, settings and notes to the pair's [`PathInfo`](crate::PathInfo). Call it only when it is certain
    /// that this fabric will be used.
    pub(crate) fn own_up(&self, pair: &mut Pair, settings: &Settings) {
        pair.account.heed("relaxed-ordering", if settings.relaxed_ordering { "on" } else { "off" });
        let given = [
            ("gid-index", settings.gid_index),
            ("traffic-class", settings.traffic_class),
            ("service-level", settings.service_level),
        ];
        given
            .into_iter()
            .for_each(|(option, value)| value.into_iter().for_each(|value| pair.account.heed(option, value)));
        self.detour.iter().for_each(|why| pair.account.note(format!("{DETOUR}{why}")));
        let (end, gid) = &self.ends[pair.side()];
        let mtu = self.ends[0].0.port.mtu.min(self.ends[1].0.port.mtu);
        let gigabits = end.gigabits.filter(|_| !end.software);
        let rate = gigabits.map(|rate| format!(", {rate} Gb/s")).unwrap_or_default();
        pair.account.adapter = Some(Adapter {
            name: end.name.clone(),
            details: format!("{}, MTU {mtu}{rate}", end.address(*gid)),
            gigabits,
        });
        pair.account.stand_ins.extend(self.is_stand_in.then(|| "the RDMA adapter is emulated".into()));
        if let Some((end, _)) = self.ends.iter().find(|(end, _)| end.software) {
            pair.account
                .note(format!("{} is RDMA in software, so this measures the kernel and not an adapter", end.name));
        }
        if pair.on_one_node() && self.ends[0].0.name == self.ends[1].0.name {
            pair.account
                .note(format!("both ranks use {}, so messages turn round inside it and cross no cable", end.name));
        }
    }
}
