//! The descriptions of an emulated HCA or other NIC, and of the place of a device in the PCIe topology.

use serde::{Deserialize, Deserializer, Serialize};

/// Text that lives as long as the process. The alias keeps serde from borrowing it from its input.
type Text = &'static str;

/// A PCIe link: its speed in GT/s, and its number of lanes.
pub type PcieLink = (f64, u32);

/// The link layer of an emulated HCA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    /// InfiniBand, on which ports are addressed by LID.
    InfiniBand,
    /// RoCE with four GIDs on each port, of which only the last is routable.
    Roce,
}

/// An emulated HCA with one port. Its LID is 11 plus its index in the node's list.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EmulatedHca {
    /// The device name, such as `mlx5_0`.
    #[serde(deserialize_with = "leak_text")]
    pub name: Text,
    /// The link layer. With `None`, it is that of [`Peripherals::network`](super::Peripherals::network).
    pub link_layer: Option<LinkLayer>,
    /// The rate in Gb/s that sysfs reports, if it reports one.
    pub gigabits: Option<u32>,
    /// Whether the port is down.
    pub is_down: bool,
    /// Whether the port's count of symbol errors rises whenever a process lists the HCAs.
    pub has_rising_errors: bool,
    /// The active MTU, in bytes.
    pub mtu: u32,
    /// The set of switches that the port is cabled to. Packets stay within it. With `None`, no packets arrive.
    pub fabric: Option<u8>,
    /// The subnet, which determines the InfiniBand subnet prefix or the IPv4 /24 network. A RoCE fabric routes between
    /// its subnets.
    pub subnet: u8,
    /// Whether an InfiniBand router forwards packets from other subnets to this port, by its floating LID (FLID).
    pub has_flid: bool,
    /// Whether InfiniBand packets need a global route header even within the subnet, as on some virtual functions.
    pub requires_grh: bool,
    /// The P_Key table.
    #[serde(deserialize_with = "leak_list")]
    pub pkeys: &'static [u16],
    /// The PCI function. With `None`, sysfs does not say where the HCA is.
    pub function: Option<PciFunction>,
    /// The Data Direct function, if the HCA has one.
    pub data_direct: Option<PciFunction>,
    /// The vital product data (VPD). With `None`, it cannot be read, as for any user but root.
    #[serde(skip)]
    pub vpd: Option<Text>,
}

/// An emulated EFA or Slingshot NIC, which only libfabric can use.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OfiNic {
    /// The device name, such as `cxi0`.
    #[serde(deserialize_with = "leak_text")]
    pub name: Text,
    /// The rate in Gb/s.
    pub gigabits: u32,
    /// The PCI function.
    pub function: PciFunction,
}

/// A PCI function and its place in the PCIe topology.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PciFunction {
    /// The PCI address, such as `0000:18:00.0`.
    #[serde(deserialize_with = "leak_text")]
    pub address: Text,
    /// The number of the host bridge above the function.
    pub host_bridge: u8,
    /// The NUMA node. All CPUs of the machine that runs the test count as node 0.
    pub numa_node: u8,
    /// The function's own link. A virtual function reports none.
    pub link: Option<PcieLink>,
    /// The best link that the function and its slot support, if that is not `link`.
    pub max_link: Option<PcieLink>,
    /// The upstream link of the host bridge's PCIe switch, if the function is on that switch and not on a root port.
    pub switch_link: Option<PcieLink>,
}

impl EmulatedHca {
    /// Returns an HCA of unknown rate and place. Its P_Key table is as in a cloud: limited membership of the default
    /// partition, an empty entry, and the tenant's partition.
    pub const fn named(name: &'static str) -> Self {
        Self {
            name,
            link_layer: None,
            gigabits: None,
            is_down: false,
            has_rising_errors: false,
            mtu: 4096,
            fabric: Some(0),
            subnet: 0,
            has_flid: false,
            requires_grh: false,
            pkeys: &[0x7fff, 0x8000, 0x8012],
            function: None,
            data_direct: None,
            vpd: Some(""),
        }
    }
}

impl PciFunction {
    /// Returns a function with a PCIe 5.0 x16 link to a root port.
    pub const fn on_root_port(address: &'static str, host_bridge: u8, numa_node: u8) -> Self {
        Self { address, host_bridge, numa_node, link: Some((32.0, 16)), max_link: None, switch_link: None }
    }

    /// Returns a function on the switch below a host bridge. All links are PCIe 5.0 x16.
    pub const fn on_switch(address: &'static str, host_bridge: u8, numa_node: u8) -> Self {
        Self { switch_link: Some((32.0, 16)), ..Self::on_root_port(address, host_bridge, numa_node) }
    }

    /// Returns the function's directory, relative to the root of sysfs.
    pub(crate) fn sysfs_path(&self) -> String {
        let (host_bridge, address) = (format!("devices/pci0000:{:02x}", self.host_bridge), self.address);
        let slot = address.split('.').next().unwrap_or(address);
        let switch = if self.switch_link.is_some() {
            format!("/root-port-{0:02x}/switch-{0:02x}", self.host_bridge)
        } else {
            String::new()
        };
        format!("{host_bridge}{switch}/port-of-{slot}/{address}")
    }
}

fn leak_text<'de, D: Deserializer<'de>>(input: D) -> Result<Text, D::Error> {
    Ok(String::deserialize(input)?.leak())
}

pub(crate) fn leak_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<&'static [T], D::Error> {
    Ok(Vec::deserialize(input)?.leak())
}
