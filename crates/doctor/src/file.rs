//! Writes the facts file (the doctor's observations, as `ferry doctor --json` stores them), and reads it back with
//! checks of its size and consistency.

use std::io::{self, Read, Write};

use ferrybench_record::JsonFormat;
use ferrybench_record::matrix::MAX_RANKS;
use itertools::chain;

use crate::bounds::{MAX_DEVICE_ENTRIES, MAX_DEVICES, MAX_TRIALS, MAX_UNREAD};
use crate::facts::{DeviceFacts, Facts, PciePath, RankFacts};

const FORMAT: JsonFormat = JsonFormat {
    name: "ferrybench-doctor",
    version: 1,
    description: "a file from ferry doctor --json",
    max_bytes: 256 << 20,
};
/// The highest PCIe speed that a file may contain, in GT/s. It is far above that of any PCIe generation.
const MAX_GIGATRANSFERS: f64 = 1e6;

impl Facts {
    /// Creates empty facts in the current format, for a run whose start time is `started`.
    pub fn new(started: String) -> Self {
        let (format, version) = (FORMAT.name.into(), env!("CARGO_PKG_VERSION").into());
        Self { format, format_version: FORMAT.version, version, started, ..Self::default() }
    }

    /// Writes the facts as one line of JSON.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }

    /// Reads and validates a file that this release or any earlier one wrote.
    pub fn read(input: impl Read) -> Result<Self, String> {
        let facts: Self = FORMAT.read(input)?;
        facts.validate().map(|()| facts)
    }

    fn validate(&self) -> Result<(), String> {
        if !(1..=MAX_RANKS).contains(&self.ranks.len()) || self.trials.len() > MAX_TRIALS {
            Err(format!("it must contain from 1 to {MAX_RANKS} ranks, and at most {MAX_TRIALS} test transfers"))
        } else if self.trials.iter().flat_map(|trial| trial.ranks).any(|rank| rank >= self.ranks.len()) {
            Err("it is damaged: a test transfer names a rank that is not in the file".into())
        } else if let Some(rank) = self.ranks.iter().position(has_impossible_link) {
            Err(format!("it is damaged: rank {rank} has a PCIe link of an impossible speed"))
        } else if let Some(rank) = self.ranks.iter().position(is_too_large) {
            let limit = format!("{MAX_DEVICES} GPUs or HCAs, with {MAX_DEVICE_ENTRIES} links each");
            Err(format!("rank {rank} exceeds the limit of {limit}"))
        } else {
            Ok(())
        }
    }
}

fn pcie_paths(devices: &DeviceFacts) -> impl Iterator<Item = &PciePath> {
    chain!(
        devices.gpus.iter().map(|gpu| &gpu.bus),
        devices.unlisted_gpus.iter().map(|gpu| &gpu.bus),
        devices.adapters.iter().flat_map(|nic| chain!([&nic.bus], &nic.data_direct)),
        devices.ofi_nics.iter().map(|nic| &nic.bus),
    )
}

fn has_impossible_link(RankFacts { devices, .. }: &RankFacts) -> bool {
    let mut links = pcie_paths(devices).flat_map(|bus| &bus.hops).flat_map(|hop| [hop.link, hop.max_link]).flatten();
    links.any(|link| !(0.0..=MAX_GIGATRANSFERS).contains(&link.gigatransfers))
}

fn is_too_large(RankFacts { devices, .. }: &RankFacts) -> bool {
    let gpu_list_lengths = devices.gpus.iter().flat_map(|gpu| [gpu.nvlinks.len(), gpu.peers.len()]);
    let nic_list_lengths = devices.adapters.iter().flat_map(|nic| [nic.ports.len(), nic.registrations.len()]);
    let path_lengths = pcie_paths(devices).map(|bus| bus.hops.len());
    devices.gpus.len().max(devices.adapters.len()).max(devices.unlisted_gpus.len()) > MAX_DEVICES
        || devices.unread.len() > MAX_UNREAD
        || chain!(gpu_list_lengths, nic_list_lengths, path_lengths).any(|length| length > MAX_DEVICE_ENTRIES)
}
