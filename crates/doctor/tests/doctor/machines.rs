//! The facts of a healthy server, with helpers that inject problems into them and that inspect the report.

use ferrybench_doctor::Diagnosis;
use ferrybench_doctor::facts::*;
use strum::IntoEnumIterator;

pub(crate) const X16: PcieLink = PcieLink { gigatransfers: 16.0, lanes: 16 };

/// Returns the PCIe path of a device on `port` of the switch below host bridge `bridge`. Each socket has two host
/// bridges.
fn pcie_path(bridge: usize, port: usize) -> PciePath {
    let number = 0x20 * (bridge + 1);
    let addresses = [(number, 1), (number + 1, 0), (number + 2, port), (number + 3 + port, 0)];
    let hop = |(bus, device)| PcieHop {
        address: format!("0000:{bus:02x}:{device:02x}.0"),
        link: Some(X16),
        max_link: Some(X16),
        corrected_errors: Some(0),
        uncorrected_errors: Some(0),
        acs_redirects: Some(false),
        relaxed_ordering: Some(true),
        read_request_bytes: Some(4096),
    };
    let (root, socket) = (format!("pci0000:{number:02x}"), Some(bridge / 2));
    PciePath {
        root,
        hops: addresses.map(hop).into(),
        numa_node: socket,
        socket,
        iommu: Some("identity".into()),
        is_awake: true,
    }
}

pub(crate) fn trial(transport: &str, buffers: &str) -> TransportTrial {
    TransportTrial {
        transport: transport.into(),
        buffers: buffers.into(),
        outcome: TrialOutcome::Works,
        ..TransportTrial::default()
    }
}

/// Returns the facts of a two-socket server with four PCIe switches, each of which has two GPUs and one HCA.
pub(crate) fn healthy_server() -> Facts {
    let gpu = |index: usize| GpuFacts {
        name: "GPU model".into(),
        uuid: format!("GPU-{index}"),
        bus: pcie_path(index / 2, index % 2),
        peers: (0..8).filter(|other| *other != index && other / 4 == index / 4).collect(),
        supports_rdma: true,
        mps: Some(false),
        other_processes: Some(0),
        bar1_bytes: Some([64 << 30; 2]),
        is_mig: Some(false),
        is_vgpu: Some(false),
        ..GpuFacts::default()
    };
    let hca = |index: usize| NicFacts {
        name: format!("mlx5_{index}"),
        bus: pcie_path(index, 2),
        ports: vec![PortFacts { number: 1, is_active: true, gigabits: Some(200.0), mtu: 4096, ..PortFacts::default() }],
        registrations: RegistrationKind::iter()
            .map(|memory| RegistrationResult { memory, bytes: 32 << 20, error: None })
            .collect(),
        ..NicFacts::default()
    };
    let devices = DeviceFacts {
        gpus: (0..8).map(gpu).collect(),
        own_gpu: Some(0),
        adapters: (0..4).map(hca).collect(),
        pointer_check: Some(ProbeResult::default()),
        cma: Some(ProbeResult::default()),
        nccl: Some(NcclFacts { version: "2.27.5".into(), library: "/lib/libnccl.so.2".into() }),
        ..DeviceFacts::default()
    };
    let cpus = CpuFacts {
        sockets: [(0, "0-15"), (1, "16-31")].map(|(id, cpus)| CpuSocket { id, cpus: cpus.into() }).into(),
        usable_cores: (0..32).collect(),
        usable_sockets: vec![0, 1],
        ..CpuFacts::default()
    };
    let loaded = Some(ModuleState::Loaded);
    let system =
        SystemFacts { shm_free_bytes: Some(1 << 36), peer_memory: loaded, gdrdrv: loaded, ..SystemFacts::default() };
    let on_gpus = ["staged", "ipc", "resident", "gdrcopy", "gdr"].map(|transport| trial(transport, "D D"));
    let trials = ["shm", "tcp", "verbs"].map(|transport| trial(transport, "H H")).into_iter().chain(on_gpus).collect();
    Facts {
        ranks: vec![RankFacts { host: "a".into(), system, cpus, devices }],
        trials,
        nccl_trial: Some(NcclTrial { outcome: TrialOutcome::Works, ..NcclTrial::default() }),
        ..Facts::new("2026-01-01T00:00:00Z".into())
    }
}

/// Turns the facts into those of two ranks on the same node, in which rank N uses GPU N.
pub(crate) fn make_two_ranks(facts: &mut Facts) {
    facts.ranks.push(facts.ranks[0].clone());
    facts.ranks[1].devices.own_gpu = Some(1);
    facts.trials.iter_mut().for_each(|trial| trial.ranks = [0, 1]);
}

pub(crate) fn set_outcome(facts: &mut Facts, transport: &str, outcome: TrialOutcome) {
    let trial = facts.trials.iter_mut().find(|trial| trial.transport == transport).unwrap();
    (trial.outcome, trial.detail) = (outcome, "its own words".into());
}

pub(crate) fn fail_registrations(facts: &mut Facts, kinds: &[RegistrationKind]) {
    let all = facts.ranks[0].devices.adapters.iter_mut().flat_map(|hca| &mut hca.registrations);
    all.filter(|tried| kinds.contains(&tried.memory)).for_each(|tried| tried.error = Some("refused".into()));
}

pub(crate) fn to_json(facts: &Facts) -> String {
    let mut file = Vec::new();
    facts.write(&mut file).unwrap();
    String::from_utf8(file).unwrap()
}

/// Returns the report, after a round trip of the facts through their file format.
pub(crate) fn report(facts: &Facts) -> String {
    let (facts, mut text) = (Facts::read(to_json(facts).as_bytes()).unwrap(), Vec::new());
    Diagnosis::of(&facts).write(&mut text).unwrap();
    let text = String::from_utf8(text).unwrap();
    assert_eq!(Diagnosis::of(&facts).faults().is_some(), text.contains("\n FAULT: "));
    text
}

/// Returns the severity and title of every finding that is not a note.
pub(crate) fn problems(facts: &Facts) -> Vec<String> {
    let is_problem = |line: &&str| ["FAULT: ", "warning: ", "unknown: "].iter().any(|kind| line.starts_with(kind));
    report(facts).lines().map(str::trim).filter(is_problem).map(Into::into).collect()
}

/// Asserts that the report contains each of `parts`, with runs of spaces collapsed to one.
#[track_caller]
pub(crate) fn assert_report_contains(facts: &Facts, parts: &[&str]) {
    let text = report(facts).split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` in\n{}", report(facts)));
}
