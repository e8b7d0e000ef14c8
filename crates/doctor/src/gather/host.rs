//! Collects the facts about this process and its node that come from the kernel, without calling any device driver.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

use ferrybench_memory::verbs::has_peer_memory;
use ferrybench_system::{Cpu, Machine, cpu_quota, field, parse_list, pci, read, usable_cpus};
use itertools::Itertools;
use rustix::process::{Resource, getrlimit};

use crate::facts::{Cpus, Devices, Module, Rank, Socket, System};
use crate::wording::ranges;

/// Collects this rank's system and CPU facts, and combines them with the device facts from the probe process.
pub fn rank(devices: Devices) -> Rank {
    let Machine { kernel, architecture, cpu_model, gpu_driver } = Machine::here();
    let namespace = |kind| fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default().display().to_string();
    let shm = fs::metadata("/dev/shm").map(|folder| folder.dev().to_string()).unwrap_or_default();
    let modules = read(format!("/lib/modules/{kernel}/modules.dep"));
    let module = |is_loaded: bool, files: &[&str]| match &modules {
        _ if is_loaded => Module::Loaded,
        Some(all) if files.iter().any(|file| all.contains(file)) => Module::Installed,
        Some(_) => Module::Absent,
        None => Module::Unloaded,
    };
    let on_bus =
        fs::read_dir(pci::DEVICES).into_iter().flatten().flatten().filter(|device| pci::is_gpu(&device.path()));
    let system = System {
        boot: read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        namespaces: ["pid", "ipc", "user"]
            .map(|kind| (kind.into(), namespace(kind)))
            .into_iter()
            .chain([("/dev/shm".into(), shm)])
            .collect(),
        is_virtual: is_virtual(),
        memlock_bytes: getrlimit(Resource::Memlock).current,
        shm_free_bytes: rustix::fs::statvfs("/dev/shm").ok().map(|shm| shm.f_bavail.saturating_mul(shm.f_frsize)),
        ptrace_scope: read("/proc/sys/kernel/yama/ptrace_scope").and_then(|scope| scope.parse().ok()),
        has_seccomp: read("/proc/self/status")
            .is_some_and(|text| field(&text, "Seccomp").is_some_and(|mode| mode != "0")),
        is_open_driver: read("/proc/driver/nvidia/version").is_some_and(|banner| banner.contains("Open Kernel Module")),
        visible_devices: env::var("CUDA_VISIBLE_DEVICES").ok(),
        gpus_on_bus: on_bus.map(|device| device.file_name().to_string_lossy().into()).sorted().collect(),
        peer_memory: Some(module(has_peer_memory(), &["/nvidia-peermem.ko", "/nv_peer_mem.ko"])),
        gdrdrv: Some(module(Path::new("/sys/module/gdrdrv").exists(), &["/gdrdrv.ko"])),
        kernel,
        architecture,
        gpu_driver,
    };
    let host = rustix::system::uname().nodename().to_string_lossy().into();
    Rank { host, system, cpus: cpus(cpu_model), devices }
}

/// Returns whether this is a virtual machine. Arm has no `hypervisor` CPU flag, so there the DMI vendor and product
/// names decide.
fn is_virtual() -> bool {
    let has_flag =
        read("/proc/cpuinfo").and_then(|text| Some(field(&text, "flags")?.split(' ').any(|flag| flag == "hypervisor")));
    has_flag.unwrap_or_else(|| {
        let names = ["sys_vendor", "product_name"]
            .map(|name| read(format!("/sys/class/dmi/id/{name}")).unwrap_or_default())
            .concat();
        let makers = ["QEMU", "KVM", "Virtual", "Amazon EC2", "Google Compute", "OpenStack", "Xen"];
        makers.iter().any(|maker| names.contains(maker)) && !names.contains("metal")
    })
}

fn cpus(model: Option<String>) -> Cpus {
    let online = parse_list(&read("/sys/devices/system/cpu/online").unwrap_or_default());
    let sockets = online.into_iter().into_group_map_by(|&id| Cpu::describe(id).socket).into_iter().sorted();
    let usable = usable_cpus().unwrap_or_default();
    let governor = |cpu: &Cpu| read(format!("/sys/devices/system/cpu/cpu{}/cpufreq/scaling_governor", cpu.id));
    Cpus {
        model,
        sockets: sockets.map(|(id, cpus)| Socket { id, cpus: ranges(cpus) }).collect(),
        usable_cores: usable.iter().map(|cpu| cpu.core).sorted().dedup().collect(),
        usable_sockets: usable.iter().map(|cpu| cpu.socket).sorted().dedup().collect(),
        quota: cpu_quota(),
        governor: usable.first().and_then(governor),
        clock_source: read("/sys/devices/system/clocksource/clocksource0/current_clocksource"),
    }
}
