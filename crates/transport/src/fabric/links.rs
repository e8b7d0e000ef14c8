//! Creates and connects a queue pair (QP) over the two selected ports, and tests it with a probe message each way.

use std::time::{Duration, Instant};

use ferrybench_memory::verbs::{Address, Pinning, Queue, Service};
use ferrybench_memory::{self as memory, Buffer, Gpu, MemoryKind, RemoteWrites};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::choice::Candidate;
use super::{Fabric, LOST_MESSAGE};
use crate::error::{Error, Result};
use crate::fault::FaultKind;
use crate::link::{Direction, Duplex, Link, Progress, Route};
use crate::pair::Pair;
use crate::protocols::rdma::{self, Parts, Rdma, Registrar};
use crate::regions::{Regions, Span};
use crate::settings::Settings;

/// The size of a probe message. It spans several packets, so an MTU that a switch drops is detected immediately.
const TRIAL_BYTES: usize = 16 << 10;
/// How long to wait for the probe. This is well above the time after which an HCA stops retransmitting.
const TRIAL_TIME: Duration = Duration::from_secs(8);
/// The most that one poll counts toward the probe's timeout. A longer poll means that the process was suspended.
const LONGEST_POLL: Duration = Duration::from_millis(500);
/// The largest single RDMA write, in bytes. HCAs differ in how they handle lengths above this.
const LONGEST_WRITE: u32 = 1 << 30;

/// What each rank sends to its peer about its QP.
#[derive(Serialize, Deserialize)]
struct Manner {
    address: Address,
    /// The largest message that the QP sends inline, in bytes. `None` for device buffers.
    inline: Option<usize>,
    /// A description of how device buffers are registered. `None` for host buffers.
    pinning: Option<String>,
}

impl Fabric {
    /// Connects and probes a link for this rank's buffers, which are on `gpu` or else in host memory. Collective over
    /// the pair.
    pub(crate) fn link(
        &self,
        pair: &Pair,
        settings: &Settings,
        transport: &'static str,
        gpu: Option<&Gpu>,
    ) -> Result<Rdma> {
        let on_gpu = pair.gather(gpu.is_some())?.contains(&true);
        let memory = if gpu.is_some() { MemoryKind::Device } else { MemoryKind::Pageable };
        let trial = pair.agree(Buffer::new(memory, 2 * TRIAL_BYTES, gpu))?;
        let (registrar, pinning) = pair.agree(self.registrar(gpu, &trial))?;
        let visibility = pair.agree(gpu.map(RemoteWrites::of).transpose())?;
        let (Candidate { port, .. }, gid) = self.ends[pair.side()].clone();
        let mut queue = pair.agree(Queue::new(&self.domain, &port, [rdma::SENDS, rdma::RECEIVES], on_gpu))?;
        let letters = pair.agree(Rdma::letters().and_then(|letters| self.domain.register(&letters)))?;

        let flushed = if visibility.as_ref().is_some_and(RemoteWrites::need_flush) { ", with a flush" } else { "" };
        let manners = pair.gather(Manner {
            address: Address { port, gid, number: queue.number(), sequence: fastrand::u32(..1 << 24) },
            inline: gpu.is_none().then(|| queue.inline_bytes()),
            pinning: pinning.map(|pinning| format!("{pinning}{flushed}")),
        })?;
        let [ours, theirs] = [pair.side(), 1 - pair.side()].map(|side| &manners[side]);
        let service =
            Service { level: settings.service_level.unwrap_or(0), traffic_class: settings.traffic_class.unwrap_or(0) };
        let connected = queue.connect(&ours.address, &theirs.address, service).map_err(Error::from);

        let longest = ours.address.port.longest.min(theirs.address.port.longest).clamp(1, LONGEST_WRITE) as usize;
        let pinnings = manners.iter().filter_map(|manner| manner.pinning.as_ref()).unique().join(" and by ");
        let pinnings = if on_gpu { format!(", device memory by {pinnings}") } else { pinnings };
        let inline = Duplex { send: ours.inline, receive: theirs.inline };
        let reaches_running_kernels = visibility.as_ref().is_none_or(RemoteWrites::reach_running_kernels);
        let route = Route { awaits_receive: true, reaches_running_kernels, proven: false, ..pair.route(transport, "") };
        let route = Box::new(move |direction, len| {
            let how = if inline[direction].is_some_and(|limit| len <= limit) { "an inline" } else { "an" };
            Route { mechanism: format!("{how} RDMA write{pinnings}"), ..route.clone() }
        });
        let hasty = settings.plants(FaultKind::EarlyCompletion);
        let parts = Parts { queue, letters, registrar, visibility, longest, hasty, route };
        let mut link = pair.agree(connected.and_then(|()| Rdma::new(parts)))?;

        self.try_out(pair, &mut link, &trial)?;
        Ok(link)
    }

    /// Returns a function that registers buffers like `sample`. For device memory it tries dma-buf and then the peer
    /// memory module on `sample`, and also returns the method that worked.
    fn registrar(&self, gpu: Option<&Gpu>, sample: &Buffer) -> memory::Result<(Registrar, Option<Pinning>)> {
        let domain = self.domain.clone();
        let Some(gpu) = gpu else { return Ok((Box::new(move |buffer| domain.register(buffer)), None)) };
        let mut obstacles = Vec::new();
        for pinning in [Pinning::DmaBuf, Pinning::PeerMemory] {
            match domain.register_device(sample, pinning) {
                Ok(_) => return Ok((Box::new(move |buffer| domain.register_device(buffer, pinning)), Some(pinning))),
                Err(error) => obstacles.push(error.to_string()),
            }
        }
        let info = gpu.info();
        Err(memory::Error::Unavailable(if gpu.info().supports_rdma() {
            obstacles.join(". And ")
        } else {
            format!(
                "GPU {} ({}) has no GPUDirect RDMA, which needs a data-centre or workstation card",
                info.index, info.name
            )
        }))
    }

    /// Sends one message each way. A wrong GID or blocked PCIe P2P traffic shows only when data has to move.
    fn try_out(&self, pair: &Pair, link: &mut Rdma, buffer: &Buffer) -> Result<()> {
        pair.agree(link.register(0, Some(buffer)))?;
        for direction in Direction::BOTH {
            link.post(direction, Span { region: 0, offset: direction as usize * TRIAL_BYTES, len: TRIAL_BYTES });
        }
        let (regions, mut progress, mut outcome, mut waited) =
            (Regions::default(), Progress::default(), Ok(()), Duration::ZERO);
        let is_done = |progress: &Progress| progress.complete == Duplex { send: 1, receive: 1 };
        while outcome.is_ok() && !is_done(&progress) && waited < TRIAL_TIME {
            let start = Instant::now();
            outcome = link.advance(&regions, &mut progress);
            std::thread::yield_now();
            waited += start.elapsed().min(LONGEST_POLL);
        }
        // Errors are exchanged before timeouts, because the rank without the error has only seen nothing arrive.
        let tried =
            pair.agree(outcome).and_then(|()| pair.agree(is_done(&progress).then_some(()).ok_or("nothing arrived")));
        let between = self.ends.iter().map(|(end, gid)| format!("{} ({})", end.name, end.address(*gid))).join(" and ");
        Error::attempt(tried)?.map_err(|why| Error::Refused(format!("{LOST_MESSAGE} {between} failed: {why}")))?;
        link.start_afresh();
        link.register(0, None)
    }
}
