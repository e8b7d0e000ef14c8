//! Reads a device's PCIe path from sysfs, with the link state and the configuration of each hop (each bridge on the
//! path, and the device itself).

use std::fs;
use std::iter::successors;
use std::path::Path;

use ferrybench_system::{pci, read_trimmed};

use crate::facts::{PcieHop, PcieLink, PciePath};

// Offsets, IDs and bits of the PCI configuration space, named as in Linux's `pci_regs.h`.
const CAPABILITY_LIST: usize = 0x34;
const CAP_ID_EXP: u8 = 0x10;
const EXP_DEVCTL: usize = 8;
const EXP_DEVCTL_RELAX_EN: u16 = 0x10;
const CFG_SPACE_SIZE: usize = 256;
const EXT_CAP_ID_ACS: u16 = 0x0d;
const ACS_CTRL: usize = 6;
/// The ACS control bits for P2P Request Redirect and P2P Completion Redirect.
const ACS_RR_CR: u16 = 0x0c;
/// A bound on the walk through a capability list, because a corrupt list may contain a cycle.
const MAX_CAPABILITIES: usize = 480;

/// Reads the PCIe path of the device whose sysfs directory is `device`. `is_awake` is false for an idle GPU, which may
/// have lowered its link speed.
pub(super) fn read_path(device: &Path, is_awake: bool) -> PciePath {
    let chain = pci::upstream_path(device);
    let has_group = device.join("iommu_group").exists();
    let no_group = device.exists().then(|| "none".into());
    let hops = chain.iter().skip(1).filter(|directory| directory.join("vendor").exists());
    PciePath {
        root: chain.first().map(|root| name(root)).unwrap_or_default(),
        hops: hops.map(|directory| read_hop(directory)).collect(),
        numa_node: read_trimmed(device.join("numa_node")).and_then(|node| node.parse().ok()),
        socket: pci::socket(device),
        iommu: if has_group { read_trimmed(device.join("iommu_group/type")) } else { no_group },
        is_awake,
    }
}

/// Returns the name of the AER counts and the reason, if those of the device could not be read.
pub(super) fn why_aer_is_unread(bus: &PciePath) -> Option<(&'static str, String)> {
    let is_unread = bus.hops.last().is_none_or(|hop| hop.corrected_errors.is_none());
    is_unread.then(|| ("aer_counts", "the kernel does not count this device's PCIe errors".into()))
}

fn name(directory: &Path) -> String {
    directory.file_name().unwrap_or_default().to_string_lossy().into()
}

fn read_hop(directory: &Path) -> PcieHop {
    let link = |which: &str| {
        let gigatransfers =
            read_trimmed(directory.join(format!("{which}_link_speed")))?.split(' ').next()?.parse().ok()?;
        let lanes = read_trimmed(directory.join(format!("{which}_link_width")))?.parse().ok()?;
        // A virtual function or a sleeping device reports an invalid width.
        (1..=32).contains(&lanes).then_some(PcieLink { gigatransfers, lanes })
    };
    let errors = |file: &str, total: &str| -> Option<u64> {
        read_trimmed(directory.join(file))?.lines().find_map(|line| line.strip_prefix(total)?.parse().ok())
    };
    let uncorrected =
        errors("aer_dev_fatal", "TOTAL_ERR_FATAL ").zip(errors("aer_dev_nonfatal", "TOTAL_ERR_NONFATAL "));
    let config = fs::read(directory.join("config")).unwrap_or_default();
    let control = device_control(&config).filter(|_| !directory.join("physfn").exists());
    PcieHop {
        address: name(directory),
        link: link("current"),
        max_link: link("max"),
        corrected_errors: errors("aer_dev_correctable", "TOTAL_ERR_COR "),
        uncorrected_errors: uncorrected.map(|(fatal, other)| fatal.saturating_add(other)),
        acs_redirects: acs_redirects(&config),
        relaxed_ordering: control.map(|control| control & EXP_DEVCTL_RELAX_EN != 0),
        read_request_bytes: control.map(|control| 128 << (control >> 12 & 7)),
    }
}

fn read_u16(config: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_le_bytes(*config.get(at..)?.first_chunk()?))
}

/// Returns the Device Control register of the PCI Express capability.
fn device_control(config: &[u8]) -> Option<u16> {
    let pointer = |at: usize| config.get(at).map(|&to| usize::from(to & !3)).filter(|&to| to != 0);
    let mut capabilities = successors(pointer(CAPABILITY_LIST), |&at| pointer(at + 1)).take(MAX_CAPABILITIES);
    read_u16(config, capabilities.find(|&at| config.get(at) == Some(&CAP_ID_EXP))? + EXP_DEVCTL)
}

/// Returns whether ACS redirects P2P traffic. Returns `None` for a user other than root, who can read only the first 64
/// bytes of the configuration space.
fn acs_redirects(config: &[u8]) -> Option<bool> {
    let next = |&at: &usize| Some(usize::from(read_u16(config, at + 2)? >> 4) & !3).filter(|&to| to >= CFG_SPACE_SIZE);
    let mut capabilities = successors(Some(CFG_SPACE_SIZE), next).take(MAX_CAPABILITIES);
    let acs = capabilities.find(|&at| read_u16(config, at) == Some(EXT_CAP_ID_ACS));
    let control = acs.and_then(|at| read_u16(config, at + ACS_CTRL)).unwrap_or(0);
    (config.len() >= CFG_SPACE_SIZE).then_some(control & ACS_RR_CR != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a configuration space in which power management precedes PCI Express, and AER precedes ACS.
    fn config(device_control: u16, acs_control: u16) -> Vec<u8> {
        let mut config = vec![0; 4096];
        let words = [(0x34, 0x40), (0x40, 0x6801), (0x68, 0x10), (0x70, device_control), (0x100, 1), (0x102, 0xf241)];
        for (at, value) in words.into_iter().chain([(0xf24, 0x0d), (0xf26, 1), (0xf2a, acs_control)]) {
            config[at..at + 2].copy_from_slice(&u16::to_le_bytes(value));
        }
        config
    }

    #[test]
    fn registers_are_found_through_capability_lists_and_need_root() {
        assert_eq!([0x1d, 0x01].map(|control| acs_redirects(&config(0, control))), [Some(true), Some(false)]);
        assert_eq!(device_control(&config(0x2936, 0)), Some(0x2936));
        let unprivileged = &config(0x2936, 0x1d)[..64];
        assert_eq!((acs_redirects(unprivileged), device_control(unprivileged)), (None, None));
        assert_eq!((acs_redirects(&[0xff; 4096]), device_control(&[0xff; 4096])), (Some(false), None));
    }

    #[test]
    fn a_device_is_read_with_every_bridge_above_it() {
        let root = tempfile::tempdir().unwrap();
        let bridge = root.path().join("devices/pci0000:10/0000:10:01.0");
        let device = bridge.join("0000:11:00.0");
        fs::create_dir_all(device.join("iommu_group")).unwrap();
        for (directory, file, text) in [
            (&bridge, "vendor", "0x8086"),
            (&bridge, "current_link_speed", "Unknown"),
            (&device, "vendor", "0x15b3"),
            (&device, "current_link_speed", "8.0 GT/s PCIe\n"),
            (&device, "current_link_width", "8\n"),
            (&device, "max_link_speed", "16 GT/s"),
            (&device, "max_link_width", "16"),
            (&device, "numa_node", "-1"),
            (&device, "iommu_group/type", "DMA-FQ\n"),
            (&device, "aer_dev_correctable", "RxErr 2\nBadTLP 5\nTOTAL_ERR_COR 7\n"),
            (&device, "aer_dev_fatal", "DLP 1\nTOTAL_ERR_FATAL 1\n"),
            (&device, "aer_dev_nonfatal", "CmpltTO 2\nTOTAL_ERR_NONFATAL 2\n"),
        ] {
            fs::write(directory.join(file), text).unwrap();
        }
        fs::write(device.join("config"), config(0x2936, 0)).unwrap();
        let endpoint = PcieHop {
            address: "0000:11:00.0".into(),
            link: Some(PcieLink { gigatransfers: 8.0, lanes: 8 }),
            max_link: Some(PcieLink { gigatransfers: 16.0, lanes: 16 }),
            corrected_errors: Some(7),
            uncorrected_errors: Some(3),
            acs_redirects: Some(false),
            relaxed_ordering: Some(true),
            read_request_bytes: Some(512),
        };
        let hops = vec![PcieHop { address: "0000:10:01.0".into(), ..PcieHop::default() }, endpoint];
        assert_eq!(
            read_path(&device, false),
            PciePath { root: "pci0000:10".into(), hops, iommu: Some("DMA-FQ".into()), ..PciePath::default() }
        );
    }
}
