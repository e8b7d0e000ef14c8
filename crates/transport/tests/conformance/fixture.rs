//! The main function of each test rank, and the fixture with which the cases build, transfer and check messages.
//!
//! Messages are seeded random bytes that are written and read with plain copies, so that the suite does not depend on
//! ferrybench's own validation code.

use std::time::Duration;

use ferrybench_bootstrap::{BootstrapConfig, Group};
use ferrybench_memory::{Buffer, Gpu, GpuInfo, MemoryKind};
use ferrybench_transport::{BufferSpec, Direction, Endpoint, Region, RejectionCause, Request, Result};

use crate::{Setup, cases, pattern_kernels};

/// The size in bytes of the source buffer and of the destination buffer.
pub(crate) const BUFFER_BYTES: usize = 5 << 20;
/// The number of guard bytes on each side of a message, which the transfer must leave unchanged.
pub(crate) const GUARD_BYTES: usize = 32;

/// One rank's connected endpoint and registered buffers.
pub(crate) struct Fixture<'a> {
    pub(crate) group: &'a Group,
    pub(crate) gpu: Option<Gpu>,
    pub(crate) memory: MemoryKind,
    pub(crate) peers: Vec<usize>,
    pub(crate) endpoint: Endpoint<'a>,
    pub(crate) source: RegisteredBuffer,
    pub(crate) destination: RegisteredBuffer,
}

pub(crate) struct RegisteredBuffer {
    pub(crate) buffer: Buffer,
    pub(crate) region: Region,
}

/// A message whose content both ranks can compute from these fields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub(crate) seed: u64,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

pub(crate) fn run(setup: &Setup) {
    let timeout = Duration::from_secs(60);
    let bootstrap = BootstrapConfig {
        manual_role: None,
        token: None,
        timeout,
        on_listening: &|_, _| (),
        on_failure: &|error| panic!("{error}"),
    };
    let group = bootstrap.connect().unwrap().unwrap_or_else(|| Group::start(setup.memory.len(), timeout).unwrap());
    run_cases(&group, setup);
    group.finalize(0, || panic!("rank 0 has not taken its leave"));
}

fn run_cases(group: &Group, setup: &Setup) {
    // The ranks are not bound to cores, and other setups run at the same time.
    group.set_shares_core(true);
    let (rank, memory) = (group.rank(), setup.memory[group.rank()]);
    let gpu = (!memory.is_host())
        .then(|| Gpu::open(&GpuInfo::visible().unwrap()[rank % setup.machine.gpus as usize]).unwrap());
    let peers: Vec<_> = (0..setup.memory.len()).filter(|&peer| peer != rank).collect();
    let connected =
        Endpoint::connect(group, &peers, BufferSpec { memory, bytes: 2 * BUFFER_BYTES }, gpu.as_ref(), &setup.settings);
    if setup.is_supported(group.node(0).is_same(group.node(1))) {
        let mut endpoint = connected.unwrap();
        let [source, destination] =
            [(); 2].map(|()| RegisteredBuffer::new(&mut endpoint, memory, gpu.as_ref(), BUFFER_BYTES).unwrap());
        let mut fixture = Fixture { group, gpu, memory, peers, endpoint, source, destination };
        pattern_kernels::kernels_agree_with_the_host(&fixture).unwrap();
        for (name, case) in cases::ALL {
            eprintln!("rank {rank}: {name}");
            case(&mut fixture).unwrap();
            fixture.barrier().unwrap();
        }
        fixture.endpoint.deregister(fixture.source.region).unwrap();
        fixture.endpoint.deregister(fixture.destination.region).unwrap();
    } else {
        let error = connected.err().expect("a refusal");
        assert!(error.is_unavailable() && error.rejection_cause() == Some(RejectionCause::Buffers), "{error}");
    }
    group.barrier().unwrap();
}

impl RegisteredBuffer {
    pub(crate) fn new(endpoint: &mut Endpoint, memory: MemoryKind, gpu: Option<&Gpu>, size: usize) -> Result<Self> {
        let buffer = Buffer::new(memory, size, gpu)?;
        Ok(Self { region: endpoint.register(&buffer)?, buffer })
    }
}

impl Message {
    /// Returns the content of the source: the message with guard bytes on both sides.
    pub(crate) fn with_guards(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len + 2 * GUARD_BYTES];
        fastrand::Rng::with_seed(self.seed << 16 | (self.from << 8 | self.to) as u64).fill(&mut bytes);
        bytes
    }

    /// Returns the content of the destination before the transfer, which differs from the source in every byte.
    pub(crate) fn poison(self) -> Vec<u8> {
        self.with_guards().into_iter().map(|byte| !byte).collect()
    }

    /// Returns the expected content of the destination after the transfer: the message between poisoned guard bytes.
    pub(crate) fn after_transfer(self) -> Vec<u8> {
        let mut bytes = self.poison();
        bytes[GUARD_BYTES..][..self.len].iter_mut().for_each(|byte| *byte = !*byte);
        bytes
    }
}

impl Fixture<'_> {
    pub(crate) fn rank(&self) -> usize {
        self.group.rank()
    }

    /// Returns every (sender, receiver) pair, in the same order on all ranks.
    pub(crate) fn directions(&self) -> Vec<(usize, usize)> {
        let ranks = 0..=self.peers.len();
        ranks.clone().flat_map(|from| ranks.clone().map(move |to| (from, to))).filter(|(from, to)| from != to).collect()
    }

    /// Stops the persistent kernels and waits for all ranks. Collective.
    pub(crate) fn barrier(&mut self) -> Result<()> {
        self.endpoint.pause()?;
        Ok(self.group.barrier()?)
    }

    /// Fills the source or poisons the destination, if this rank is an end of `message`. The leading guard starts at
    /// `offset`.
    pub(crate) fn prepare(&self, message: Message, offset: usize) -> Result<()> {
        if self.rank() == message.from {
            self.source.buffer.write(offset, &message.with_guards())?;
        } else if self.rank() == message.to {
            self.destination.buffer.write(offset, &message.poison())?;
        }
        Ok(())
    }

    /// Posts the send or the receive, if this rank is an end of `message`.
    pub(crate) fn post(&mut self, message: Message, offset: usize) -> Result<Option<Request>> {
        let span = |end: &RegisteredBuffer| end.region.span(offset + GUARD_BYTES, message.len);
        match self.rank() {
            rank if rank == message.from => {
                self.endpoint.post(message.to, Direction::Send, &[span(&self.source)]).map(Some)
            }
            rank if rank == message.to => {
                self.endpoint.post(message.from, Direction::Receive, &[span(&self.destination)]).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Waits for `request`, and then immediately overwrites the source or checks the destination.
    pub(crate) fn complete(&mut self, request: Option<Request>, message: Message, offset: usize) -> Result<()> {
        let Some(request) = request else { return Ok(()) };
        let (poison, after_transfer) = (message.poison(), message.after_transfer());
        self.endpoint.wait(request)?;
        if self.rank() == message.from {
            return Ok(self.source.buffer.write(offset, &poison)?);
        }
        self.assert_destination(offset, &after_transfer, message)
    }

    pub(crate) fn assert_destination(&self, offset: usize, expected: &[u8], message: Message) -> Result<()> {
        let mut actual = vec![0; expected.len()];
        self.destination.buffer.read(offset, &mut actual)?;
        if actual != expected {
            let wrong = actual.iter().zip(expected).position(|(actual, expected)| actual != expected);
            panic!("{message:?} at offset {offset} is wrong from byte {wrong:?}, counting its fence");
        }
        Ok(())
    }

    /// Transfers and checks messages as one batch. Each comes with its source and destination offsets. Collective.
    pub(crate) fn transfer(&mut self, batch: &[(Message, [usize; 2])]) -> Result<()> {
        let rank = self.rank();
        let batch: Vec<_> =
            batch.iter().map(|&(message, offsets)| (message, offsets[usize::from(message.to == rank)])).collect();
        batch.iter().try_for_each(|&(message, offset)| self.prepare(message, offset))?;
        let requests: Vec<_> =
            batch.iter().map(|&(message, offset)| self.post(message, offset)).collect::<Result<_>>()?;
        batch
            .iter()
            .zip(requests)
            .try_for_each(|(&(message, offset), request)| self.complete(request, message, offset))?;
        self.barrier()
    }
}
