//! Lists the likely causes of each anomaly, each with a command that confirms it or rules it out.

use super::curve::Curve;
use super::other_gpus;
use super::setting::Setting;
use super::shapes::{SLOW_MESSAGE, Shape};
use super::switches::{self, Loss, Switch};
use crate::table::UNKNOWN;

/// The time in microseconds that a message takes if it has to wait for its process's time slice on a GPU.
const A_TURN: std::ops::RangeInclusive<f64> = 100.0..=400.0;

/// The size in bytes of the smallest CPU cache.
const SMALLEST_CACHE: usize = 32 << 10;
/// The largest slowdown that outgrowing a CPU cache can explain.
const A_CACHE: f64 = 10.0;
/// An added delay, in microseconds, that suggests a wait for a TCP timer.
const A_STALL: f64 = 10_000.0;

/// A possible cause of a finding, and the command that tests for it.
pub(crate) struct Cause {
    pub(crate) what: String,
    pub(crate) command: String,
    /// How to interpret the output of the command.
    pub(crate) verdict: &'static str,
}

/// The causes that can be inferred from a curve. [`CauseKind::describe`] has the explanation of each.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Suspect {
    TimeSlicing,
    NoGpuDirect,
    Registration,
    Tenant,
    Crowding,
    Tcp,
    ChangeOfPath,
    ChangeOfProtocol,
    EndOfGpuDirect,
    Cache,
    ShortProtocol,
    Noise,
    Staging,
    Pageable,
    NarrowLink,
    Detour,
    EarlyCompletion,
    OtherLink,
}

use Suspect::*;

/// Returns the possible causes of an anomaly, with the most likely first.
pub(super) fn of(shape: Shape, curve: &Curve, setting: &Setting) -> Vec<Cause> {
    let (is_mpi, on_gpu) = (setting.is_mpi(), setting.may_use_gpu());
    let (sizes, suspects) = match shape {
        Shape::FixedCost { cost, .. } => {
            let size = curve.spots[0].size.max(8);
            ([size; 2], of_fixed_cost(cost, curve, setting))
        }
        Shape::Cliff { before, after } => (
            [before.size, after.size],
            vec![
                (ChangeOfPath, setting.path(before.size) != setting.path(after.size)),
                (ChangeOfProtocol, is_mpi),
                (EndOfGpuDirect, on_gpu && !setting.is_managed()),
                (Tcp, after.time - before.time >= A_STALL && setting.may_cross_nodes()),
                (Cache, setting.may_use_host() && after.size >= SMALLEST_CACHE && before.rate < A_CACHE * after.rate),
                (Noise, true),
            ],
        ),
        Shape::Inversion { last, faster, .. } => (
            [last.size, faster.size],
            vec![
                (TimeSlicing, setting.is_time_sliced() && last.time >= A_TURN.start() / 10.0),
                (ChangeOfPath, setting.path(last.size) != setting.path(faster.size)),
                (Registration, is_mpi && last.time >= *A_TURN.end()),
                (ShortProtocol, is_mpi && on_gpu),
                (ChangeOfProtocol, is_mpi),
                (Noise, true),
            ],
        ),
        Shape::FarBelow { longest, .. } => (
            [longest.size; 2],
            vec![
                (Crowding, setting.shares_cpu()),
                (Tcp, setting.is_over_tcp(longest.size)),
                (Pageable, on_gpu && setting.is_pageable()),
                (Staging, on_gpu && (is_mpi || (setting.takes(longest.size, "staged") && !setting.is_pageable()))),
                (NarrowLink, true),
                (Detour, on_gpu),
            ],
        ),
        Shape::LowPlateau { longest, .. } => {
            ([longest.size; 2], vec![(Tcp, true), (Staging, on_gpu), (Crowding, true), (NarrowLink, true)])
        }
        Shape::Unwaited { longest, .. } => ([longest.size; 2], vec![(EarlyCompletion, true)]),
        Shape::Impossible { best, .. } => ([best.size; 2], vec![(EarlyCompletion, true), (OtherLink, true)]),
    };
    let suspects = suspects.into_iter().filter(|&(_, fits)| fits).map(|(suspect, _)| suspect).collect::<Vec<_>>();
    let losses = losses(shape, &suspects, setting).into_iter().filter(|&(_, fits)| fits && is_mpi);
    let stated = losses.filter_map(|(loss, _)| Some(of_switch(loss, switches::find(loss, setting)?, sizes, setting)));
    stated.chain(suspects.iter().map(|suspect| suspect.describe(sizes, setting))).collect()
}

/// Returns each feature that an environment variable could disable, and whether its absence would explain the anomaly.
/// A variable that the run is known to have set is listed before any inferred cause.
fn losses(shape: Shape, suspects: &[Suspect], setting: &Setting) -> [(Loss, bool); 5] {
    let suspects = |any: &[Suspect]| any.iter().any(|suspect| suspects.contains(suspect));
    let of_short = suspects(&[NoGpuDirect, ShortProtocol]) && !matches!(shape, Shape::LowPlateau { .. });
    let of_long = suspects(&[EndOfGpuDirect, Staging]);
    let may_share_node = !setting.is_between_nodes() && ["D D", UNKNOWN].contains(&setting.0.buffers);
    [
        (Loss::Rdma, suspects(&[Tcp])),
        (Loss::GpuDirect, (of_short || of_long) && setting.may_cross_nodes()),
        (Loss::GdrCopy, of_short && setting.may_use_cuda() && !setting.is_time_sliced()),
        (Loss::Ipc, of_long && setting.may_use_cuda() && may_share_node),
        (Loss::RegistrationCache, suspects(&[Registration, ChangeOfProtocol])),
    ]
}

fn of_switch(loss: Loss, Switch { name, quote }: Switch, [low, high]: [usize; 2], setting: &Setting) -> Cause {
    let direct = if setting.other_gpus().is_some() { "RDMA to the GPU's memory" } else { "GPUDirect RDMA" };
    let what = match loss {
        Loss::Rdma => format!("The messages go over TCP, because {quote} allows no RDMA transport."),
        Loss::GpuDirect => {
            format!("{direct} is switched off by {quote}, so device messages are staged through host memory.")
        }
        Loss::GdrCopy => {
            format!("{quote} leaves out GDRCopy (gdr_copy), so each short device message takes a copy by the driver.")
        }
        Loss::Ipc => format!(
            "{quote} leaves out CUDA IPC, so messages between the GPUs of a node are staged through host memory."
        ),
        Loss::RegistrationCache => {
            format!("The registration cache is switched off by {quote}, so each message registers its buffer.")
        }
    };
    let program = setting.program_over_mpi(&format!("-m {low}:{high}"));
    let command = format!("{}env -u {name} {program}", setting.launcher());
    Cause { what, command, verdict: "This runs without that setting. If it is the cause, those sizes become fast." }
}

/// Returns the cause for a run whose MPI library warned that it cannot use the fast network.
pub(super) fn fallback(setting: &Setting) -> Cause {
    Cause { what: "The MPI has fallen back to TCP.".into(), ..Tcp.describe([0; 2], setting) }
}

/// Returns the cause for a run that aborted after size `last`, or before its first row if `last` is `None`.
pub(super) fn breakdown(last: Option<usize>, setting: &Setting) -> Cause {
    let next = last.map_or(1, |last| last.saturating_mul(2).max(1));
    Cause {
        what: "A rank died or hung, or the job was ended from outside.".into(),
        command: setting.again(&format!("-m {}:{next}", last.unwrap_or(next))),
        verdict: "If it breaks again, the fault is in the path that those sizes take. If not, look at the job's limits.",
    }
}

fn of_fixed_cost(cost: f64, curve: &Curve, setting: &Setting) -> Vec<(Suspect, bool)> {
    let may_be_data = curve.empty.is_none_or(|empty| is_in_data(empty, cost));
    let may_be_network = curve.empty.is_none_or(|empty| is_in_network(empty, cost));
    let (is_mpi, on_gpu) = (setting.is_mpi(), may_be_data && setting.may_use_gpu());
    let takes_a_turn = setting.may_be_time_sliced() && curve.kind.is_time() && A_TURN.contains(&cost);
    let is_tcp = may_be_network && setting.is_over_tcp(curve.spots[0].size);
    let is_explained = on_gpu && !is_mpi && setting.is_time_sliced();
    vec![
        (Crowding, setting.shares_cpu()),
        (Tcp, is_tcp),
        (TimeSlicing, on_gpu && (setting.is_time_sliced() || takes_a_turn)),
        (NoGpuDirect, on_gpu && is_mpi),
        (Registration, may_be_data && is_mpi && (on_gpu || curve.empty.is_some())),
        (Tenant, on_gpu && (may_be_network || !is_mpi)),
        (Tcp, may_be_network && !is_tcp && setting.may_cross_nodes()),
        (Crowding, (may_be_network || !is_mpi) && !setting.shares_cpu() && !is_explained),
    ]
}

/// Returns whether most of a fixed cost applies only to messages with a payload. A 0 B message crosses the network but
/// touches no buffer. Both times are in microseconds.
pub(super) fn is_in_data(empty: f64, cost: f64) -> bool {
    empty < cost / 3.0
}

/// Returns whether a 0 B message is slow too, which points to the network. Both times are in microseconds.
pub(super) fn is_in_network(empty: f64, cost: f64) -> bool {
    empty >= SLOW_MESSAGE || !is_in_data(empty, cost)
}

pub(super) fn corruption(size: usize, setting: &Setting) -> Cause {
    let transport = if setting.is_mpi() { "--transport mpi " } else { "" };
    let command = match setting.is_managed() || setting.other_gpus().is_some() {
        true => setting.again(&format!("-c -m {size}:{size}")),
        false => format!("{}ferry verify {transport}{}", setting.launcher(), setting.buffers()),
    };
    Cause { what: "The path corrupts messages.".into(), command, verdict: "It says what kind of corruption it is." }
}

impl Suspect {
    fn describe(self, [low, high]: [usize; 2], setting: &Setting) -> Cause {
        let (sizes, launcher) = (format!("-m {low}:{high}"), setting.launcher());
        if let Some(cause) = other_gpus::describe(self, &sizes, setting) {
            return cause;
        }
        let doctor = format!("{launcher}ferry doctor");
        let (what, command, verdict): (String, _, _) = match self {
            TimeSlicing => (
                "Time-slicing: two ranks on one GPU take turns, at about 150 µs a turn. Use MPS, or a second GPU.".into(),
                format!("nvidia-cuda-mps-control -d && {}", setting.again(&sizes)),
                "If it is this, the cost goes. `echo quit | nvidia-cuda-mps-control` ends MPS.",
            ),
            NoGpuDirect => (
                "The MPI was built without GPUDirect support, or has it switched off.".into(),
                setting.ours(&sizes),
                "This leaves MPI out. If it is fast between two GPUs, the fault is in the MPI; if not, its header says what the node lacks.",
            ),
            Registration => (
                "The MPI makes a registration for every message, as when its registration cache is off.".into(),
                format!("{launcher}strace -c -e trace=ioctl {}", setting.program_over_mpi(&format!("-m {low}:{low} -i 1000"))),
                "If it is this, the calls grow in step with -i.",
            ),
            Tenant => (
                "Another process is using the GPU, and messages wait for their turn.".into(),
                doctor,
                "It counts the other processes on each GPU.",
            ),
            Crowding => (
                "The ranks share a core, or other work takes theirs, so messages wait for the scheduler.".into(),
                setting.again(&format!("-z {sizes}")),
                "Its header names the cores and warns of a shared one. Other work shows as a long tail.",
            ),
            Tcp => (
                "The messages go over TCP, or the network is slow or long.".into(),
                doctor,
                "It tries RDMA between the nodes, and says why that cannot be used. If it can, something has chosen TCP.",
            ),
            ChangeOfPath => {
                let [short, long] = [low, high].map(|size| setting.path(size).unwrap_or("auto".into()));
                let run = |path| setting.ours(&format!("--transport {path} {sizes}"));
                (
                    format!("The path changes there, from {short} to {long}, and one of the two is slow on this machine."),
                    format!("{}; {}", run(&short), run(&long)),
                    "Each shows one path at both sizes.",
                )
            }
            ChangeOfProtocol => (
                "The MPI changes its protocol there, as from eager to rendezvous, at a limit that does not suit this machine."
                    .into(),
                format!("{launcher}env UCX_PROTO_INFO=y {}", setting.program_over_mpi(&sizes)),
                "UCX prints its protocol for each size. If the step moves with UCX_RNDV_THRESH or MV2_IBA_EAGER_THRESHOLD, it is this.",
            ),
            EndOfGpuDirect => (
                "Longer messages leave GPUDirect for staging, or keep it where the bus serves it badly.".into(),
                format!("{launcher}ferry suite --out suite --buffers '{}' {sizes}", setting.buffers()),
                "It measures every path at those sizes.",
            ),
            Cache => (
                "The buffers outgrow a CPU's cache.".into(),
                "lscpu --caches".into(),
                "If it is this, the step lies near the size of one, or half of that. It is then the hardware's.",
            ),
            ShortProtocol => (
                "The MPI moves short device messages by one driver copy each, as it does without GDRCopy.".into(),
                doctor,
                "It tries GDRCopy, and says what is missing.",
            ),
            Noise => (
                "Other work disturbed those sizes.".into(),
                setting.again(&format!("--repeat 5 {sizes}")),
                "If it is this, the repeats disagree.",
            ),
            Staging => (
                "The bytes are staged through host memory, in chunks that do not fill the link.".into(),
                setting.ours(&sizes),
                "This takes the best path that there is, and its header says why not a better.",
            ),
            Pageable => (
                "The host buffers are pageable, so a CPU copies every byte once more.".into(),
                setting.again(&format!("--host-memory pinned {sizes}")),
                "If it is this, the rate nears the ceiling.",
            ),
            NarrowLink => (
                "A link on the way is narrower or slower than it should be, or is shared.".into(),
                doctor,
                "It reads the width and speed of every PCIe hop and port.",
            ),
            Detour => (
                "The bytes take a detour: across the sockets, or through the root complex because of ACS or an IOMMU.".into(),
                doctor,
                "It shows the distances, and the state of ACS and the IOMMU.",
            ),
            EarlyCompletion => (
                "The clock stops before the bytes are there, because the copy is not waited for or messages on one buffer are merged.".into(),
                setting.again(&format!("-c {sizes}")),
                "This gives each message a slot of its own, and checks it as soon as it is called complete.",
            ),
            OtherLink => (
                "The bytes do not cross that link alone, or a virtual device states a speed that it does not keep to.".into(),
                doctor,
                "It lists every link between the GPUs and adapters.",
            ),
        };
        Cause { what, command, verdict }
    }
}
