//! Gives one device of a [`Machine`] a fault of the kind that the acceptance test of a node has to find.

use super::machines::Machine;
use super::peripherals::{EmulatedHca, PciFunction};

/// A fault of one device. A GPU is given by its number on the healthy machine, and an HCA by its name.
#[derive(Clone, Copy, Debug)]
pub enum DeviceFault {
    /// The GPU's PCIe link has 8 of its 16 lanes. That does not slow its copies.
    GpuAtX8(u32),
    /// The GPU is on the bus, but the driver does not list it. The later GPUs move down by one.
    GpuNotListed(u32),
    /// The GPU is not even on the bus.
    GpuOffTheBus(u32),
    /// One of the GPU's NVLinks is down.
    NvlinkDown(u32),
    /// The GPU's count of PCIe replays rises by 100 from each read to the next.
    GpuErrors(u32),
    /// One bit flips in every message of 1 KiB or more that a stream or the copy kernel copies into the GPU's memory.
    GpuCorrupts(u32),
    /// The port reports half of its rate. That does not slow its messages.
    PortAtHalfRate(&'static str),
    /// The port is down.
    PortDown(&'static str),
    /// The port's `symbol_error` rises by 100 whenever a process lists the HCAs.
    PortErrors(&'static str),
    /// The HCA is on a root port of the other one of two sockets.
    NicOnFarSocket(&'static str),
}

/// The number of a host bridge that no machine uses.
const SPARE_HOST_BRIDGE: u8 = 0x7f;

impl Machine {
    /// Returns the machine with a fault. Faults of different kinds can be combined.
    #[must_use]
    pub fn with_fault(mut self, fault: DeviceFault) -> Self {
        let (faults, mut places) = (&mut self.gpus.faults, self.peripherals.gpus.to_vec());
        let mut hcas = self.peripherals.hcas.to_vec();
        let mut change_hca = |name, change: fn(&mut EmulatedHca)| {
            change(hcas.iter_mut().find(|hca| hca.name == name).expect("the machine has this HCA"));
        };
        match fault {
            DeviceFault::GpuAtX8(gpu) => {
                let place = &mut places[gpu as usize];
                (place.max_link, place.link) = (place.link, place.link.map(|(speed, _)| (speed, 8)));
                faults.at_x8 = Some(gpu);
            }
            DeviceFault::GpuNotListed(gpu) => {
                (faults.missing, self.peripherals.has_gpu_device_files) = (Some(gpu), true)
            }
            DeviceFault::GpuOffTheBus(gpu) => {
                places.remove(gpu as usize);
                faults.missing = Some(gpu);
            }
            DeviceFault::NvlinkDown(gpu) => faults.nvlink_down = Some(gpu),
            DeviceFault::GpuErrors(gpu) => faults.rising_errors = Some(gpu),
            DeviceFault::GpuCorrupts(gpu) => faults.corrupts = Some(gpu),
            DeviceFault::PortAtHalfRate(name) => {
                change_hca(name, |hca| hca.gigabits = hca.gigabits.map(|rate| rate / 2))
            }
            DeviceFault::PortDown(name) => change_hca(name, |hca| hca.is_down = true),
            DeviceFault::PortErrors(name) => change_hca(name, |hca| hca.has_rising_errors = true),
            DeviceFault::NicOnFarSocket(name) => change_hca(name, |hca| {
                let far =
                    |old: PciFunction| PciFunction::on_root_port(old.address, SPARE_HOST_BRIDGE, old.numa_node ^ 1);
                hca.function = hca.function.map(far);
            }),
        }
        (self.peripherals.gpus, self.peripherals.hcas) = (places.leak(), hcas.leak());
        self
    }
}
