//! One suite for every transport and every pair of buffers, with each rank in a process of its own.
//!
//! Device buffers are emulated, unless `FERRY_TEST_GPU=real` asks for the machine's own GPUs.

mod cases;
mod patterns;
mod rig;

use std::env;
use std::process::Command;

use ferrybench_emulator::Emulator;
use ferrybench_memory::MemoryKind::{self, Device, Managed, Pageable, Pinned};
use ferrybench_transport::{HostLink, Settings};
use libtest_mimic::{Arguments, Failed, Trial};

/// Names the setup that this process is a rank of.
const SETUP_VARIABLE: &str = "FERRY_TEST_SETUP";

/// The ranks, their memory, their GPUs and their transport.
#[derive(Clone)]
struct Setup {
    memory: Vec<MemoryKind>,
    machine: Emulator,
    settings: Settings,
}

impl Setup {
    fn name(&self) -> String {
        let memory: Vec<_> = self.memory.iter().map(ToString::to_string).collect();
        let Settings { transport, link, .. } = &self.settings;
        let link = if *link == HostLink::Shm { String::new() } else { format!("-over-{link}") };
        let machine = match self.machine {
            Emulator { gpus: 1, .. } => "",
            Emulator { peer_access: true, .. } => "::two-gpus",
            _ => "::two-gpus-apart",
        };
        format!("{transport}{link}::{}{machine}", memory.join("-"))
    }

    fn is_on_host(&self) -> bool {
        self.memory.iter().all(|memory| memory.is_host())
    }

    /// Whether the transport promises to serve these buffers. If not, it has to say why.
    fn is_served(&self) -> bool {
        let mappable = self.memory.iter().all(|memory| matches!(memory, Pinned | Device)) && self.machine.peer_access;
        match self.settings.transport.as_str() {
            "auto" => true,
            "shm" | "tcp" => self.is_on_host(),
            "staged" => !self.is_on_host(),
            "ipc" | "resident" => !self.is_on_host() && mappable,
            other => panic!("say which buffers {other} serves"),
        }
    }
}

fn setups() -> Vec<Setup> {
    let (one, two) = (Emulator::with_gpus(1), Emulator::with_gpus(2));
    let placements: [(&[MemoryKind], Emulator); 13] = [
        (&[Pinned, Pinned], one),
        (&[Pageable, Pageable], one),
        (&[Pinned, Pageable], one),
        (&[Pinned, Pinned, Pinned, Pinned], one),
        (&[Device, Device], one),
        (&[Device, Pinned], one),
        (&[Pinned, Device], one),
        (&[Device, Pageable], one),
        (&[Managed, Device], one),
        (&[Pinned, Managed], one),
        (&[Device, Device, Pinned], one),
        (&[Device, Device], two),
        (&[Device, Device], Emulator { peer_access: false, ..two }),
    ];
    let links = ferrybench_transport::names().map(|name| (name, HostLink::Shm)).chain([("staged", HostLink::Tcp)]);
    let mut setups = Vec::new();
    for (transport, link) in links {
        let settings = Settings { transport: transport.into(), chunk: cases::CHUNK, link, fault: None };
        let setup =
            |(memory, machine): (&[_], _)| Setup { memory: memory.to_vec(), machine, settings: settings.clone() };
        // Among more than two ranks, some pairs might be served and others not.
        setups.extend(placements.map(setup).into_iter().filter(|setup| setup.memory.len() == 2 || setup.is_served()));
    }
    setups
}

fn launch(setup: &Setup, emulated: bool) -> Result<(), Failed> {
    let mut command = Command::new(env::current_exe()?);
    let _driver = emulated.then(|| setup.machine.install(&mut command));
    let output = command.env(SETUP_VARIABLE, setup.name()).output()?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

fn main() {
    if let Ok(name) = env::var(SETUP_VARIABLE) {
        return rig::run(&setups().into_iter().find(|setup| setup.name() == name).expect("a known setup"));
    }
    let emulated = !env::var("FERRY_TEST_GPU").is_ok_and(|gpu| gpu == "real");
    let gpus = if emulated { Vec::new() } else { ferrybench_memory::GpuInfo::visible().expect("a real GPU") };
    let peer_access = gpus.get(1).map(|second| gpus[0].reaches(&second.uuid).unwrap());
    let trials = setups().into_iter().map(|setup| {
        let possible = emulated || setup.machine.gpus == 1 || peer_access == Some(setup.machine.peer_access);
        Trial::test(setup.name(), move || launch(&setup, emulated)).with_ignored_flag(!possible)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
