//! Bounds and sanitizes a [`NodeTest`], whose text may come from a file, a driver or a failed run.

use crate::benchmark::is_valid_value;
use crate::inventory::{Device, Inventory};
use crate::node_test::NodeTest;
use crate::text::sanitize;

/// The maximum number of GPUs and ports of one node.
const MAX_DEVICES: usize = 512;
/// The maximum number of figures, and of findings, of one node.
const MAX_ITEMS: usize = 10_000;

impl NodeTest {
    /// Checks that a test from a file is small and plausible enough to display. The error is a phrase that follows "its
    /// whole-node test".
    pub fn validate(&self) -> Result<(), String> {
        let Inventory { gpus, missing_gpus, ports, .. } = &self.inventory;
        let named = self.findings.iter().map(|finding| finding.devices.len());
        let named = named.chain(self.links.iter().map(|link| link.devices.len()));
        let numbers = self.links.iter().flat_map(|link| [link.value, link.line_rate]);
        if named.chain([gpus.len() + missing_gpus.len() + ports.len()]).any(|count| count > MAX_DEVICES) {
            Err(format!("has more than {MAX_DEVICES} devices"))
        } else if self.links.len().max(self.findings.len() + self.not_tested.len()) > MAX_ITEMS {
            Err(format!("has more than {MAX_ITEMS} figures or findings"))
        } else if !numbers.chain(ports.iter().map(|port| port.gigabits)).flatten().all(is_valid_value) {
            Err("has a figure that is not plausible".into())
        } else {
            Ok(())
        }
    }

    /// Returns a copy in which every text is one short line without control characters.
    pub fn sanitized(&self) -> Self {
        let mut test = self.clone();
        let Inventory { host, gpus, missing_gpus, ports } = &mut test.inventory;
        let mut texts = vec![host];
        texts.extend(missing_gpus.iter_mut().chain(&mut test.not_tested));
        for gpu in gpus {
            texts.extend([&mut gpu.model, &mut gpu.uuid, &mut gpu.pci.address]);
            texts.extend([&mut gpu.serial, &mut gpu.nearest_port, &mut gpu.pci.switch].into_iter().flatten());
        }
        for port in ports {
            texts.extend([&mut port.name, &mut port.pci.address].into_iter().chain(&mut port.pci.switch));
        }
        for finding in &mut test.findings {
            texts.extend(finding.devices.iter_mut().filter_map(name_mut).chain([&mut finding.text]));
        }
        texts.extend(test.links.iter_mut().flat_map(|link| &mut link.devices).filter_map(name_mut));
        texts.into_iter().for_each(|text| *text = sanitize(text));
        test
    }
}

fn name_mut(device: &mut Device) -> Option<&mut String> {
    match device {
        Device::Gpu(_) => None,
        Device::MissingGpu(name) | Device::Port(name) => Some(name),
    }
}
