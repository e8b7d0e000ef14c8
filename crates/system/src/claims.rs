//! Lets concurrent ferrybench runs on a node see which CPUs and GPUs the others use.
//!
//! A claim is an advisory marker that a run uses a CPU or a GPU. It is not a lock: several runs can claim the same one.
//! It is implemented as the name of a Unix datagram socket in the abstract namespace. Every user in the network
//! namespace can see it, it needs no file, and the kernel removes it when its process ends. Nothing is ever read from
//! the socket: a run that has to share a core or a GPU sends an empty datagram, and the holder only checks whether one
//! has arrived. A forged claim can therefore make a run choose another CPU or print a warning, but cannot stop the run.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::cpus::Cpu;

const PREFIX: &str = "ferrybench/";
/// The maximum number of runs that can claim the same CPU or GPU.
const MAX_CLAIMS: usize = 256;
/// The longest wait for the lock, in milliseconds. It is limited because the run that holds the lock may be stopped.
const LOCK_WAIT_MS: usize = 250;

/// A snapshot of the claims of other runs. It holds a node-wide lock, so that runs that start together choose their
/// CPUs one after the other.
pub struct Claims {
    prefix: String,
    /// The socket names without the prefix, in the form `core/CORE/CPU/SLOT` or `gpu/UUID/SLOT`. `SLOT` is a number
    /// that keeps the names distinct when several runs claim the same CPU or GPU.
    names: Vec<String>,
    _lock: Option<UnixDatagram>,
}

/// This run's claim to a CPU or a GPU, which lasts until it is dropped or the process ends.
pub struct Claim {
    /// The socket that holds the name. It is `None` if binding failed, and later runs then cannot see this claim.
    socket: Option<UnixDatagram>,
    /// Whether another run already used the same core or GPU when the claim was made.
    was_taken: bool,
}

impl Claims {
    /// Takes the lock, unless the wait for it times out, and reads the current claims from `/proc/net/unix`.
    pub fn on_this_node() -> Self {
        Self::with_prefix(PREFIX)
    }

    fn with_prefix(prefix: &str) -> Self {
        let mut attempts = (0..LOCK_WAIT_MS).map(|_| {
            let lock = bind(&format!("{prefix}lock"));
            lock.inspect_err(|_| thread::sleep(Duration::from_millis(1)))
        });
        let lock = attempts.find(|lock| !is_in_use(lock)).and_then(Result::ok);
        let (sockets, start) = (fs::read("/proc/net/unix").unwrap_or_default(), format!(" @{prefix}"));
        let sockets = String::from_utf8_lossy(&sockets);
        let names = sockets.lines().filter_map(|line| Some(line.split_once(&start)?.1.to_owned())).collect();
        Self { prefix: prefix.into(), names, _lock: lock }
    }

    /// Returns the number of other runs that use this CPU, and the number that use any thread of its core.
    pub fn users_of(&self, cpu: &Cpu) -> [usize; 2] {
        [thread_name(cpu), core_name(cpu)].map(|start| self.starting_with(&start).count())
    }

    /// Claims a CPU, and notifies the runs that use its core.
    pub fn claim_cpu(&self, cpu: &Cpu) -> Claim {
        self.claim(&thread_name(cpu), &core_name(cpu))
    }

    /// Claims a GPU, and notifies the runs that use it.
    pub fn claim_gpu(&self, uuid: &str) -> Claim {
        let name = format!("gpu/{uuid}/");
        self.claim(&name, &name)
    }

    fn claim(&self, name: &str, conflicting: &str) -> Claim {
        let mut attempts = (0..MAX_CLAIMS).map(|slot| bind(&format!("{}{name}{slot}", self.prefix)));
        let socket = attempts.find(|socket| !is_in_use(socket)).and_then(Result::ok);
        for other in self.starting_with(conflicting) {
            let address = SocketAddr::from_abstract_name(format!("{}{other}", self.prefix));
            // This fails if that run has ended, or has been notified so often that its queue is full.
            let _ = socket.as_ref().map(|socket| socket.send_to_addr(&[], &address?));
        }
        Claim { socket, was_taken: self.starting_with(conflicting).next().is_some() }
    }

    fn starting_with(&self, start: &str) -> impl Iterator<Item = &String> {
        self.names.iter().filter(move |name| name.starts_with(start))
    }
}

impl Claim {
    /// Returns whether another run has used the same core or GPU at any time since the claim was made.
    pub fn has_been_shared(&self) -> bool {
        let is_notified = |socket: &UnixDatagram| {
            poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
        };
        self.was_taken || self.socket.as_ref().is_some_and(is_notified)
    }
}

fn core_name(cpu: &Cpu) -> String {
    format!("core/{}/", cpu.core)
}

fn thread_name(cpu: &Cpu) -> String {
    format!("{}{}/", core_name(cpu), cpu.id)
}

fn bind(name: &str) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn is_in_use(bound: &io::Result<UnixDatagram>) -> bool {
    bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// Returns the claims under a prefix that no real run and no other test uses.
    fn claims(test: &str) -> Claims {
        Claims::with_prefix(&format!("ferrybench-test/{}/{test}/", std::process::id()))
    }

    /// Describes a CPU of a node on which CPUs 2n and 2n + 1 are the threads of one core.
    fn cpu(id: usize) -> Cpu {
        Cpu { id, core: id & !1, socket: 0, numa_node: None, cache: 0, cache_bytes: None }
    }

    #[test]
    fn a_claim_is_seen_until_it_is_dropped() {
        let loads = || [2, 3, 20].map(|id| claims("seen").users_of(&cpu(id)));
        let first = claims("seen").claim_cpu(&cpu(2));
        let second = claims("seen").claim_cpu(&cpu(2));
        assert_eq!(loads(), [[2, 2], [0, 2], [0, 0]]);
        drop(first);
        assert_eq!(loads(), [[1, 1], [0, 1], [0, 0]]);
        drop(second);
        assert_eq!(loads(), [[0, 0]; 3]);
    }

    #[test]
    fn both_runs_learn_that_they_share_even_after_one_has_ended() {
        let [first, apart] = [2, 4].map(|id| claims("share").claim_cpu(&cpu(id)));
        let gpu = claims("share").claim_gpu("GPU-1");
        assert!(!claims("share").claim_gpu("GPU-10").has_been_shared());
        assert_eq!([&first, &apart, &gpu].map(Claim::has_been_shared), [false; 3]);
        assert!(claims("share").claim_cpu(&cpu(3)).has_been_shared());
        assert!(claims("share").claim_gpu("GPU-1").has_been_shared());
        assert_eq!([&first, &apart, &gpu].map(Claim::has_been_shared), [true, false, true]);
    }

    #[test]
    fn runs_that_start_at_the_same_moment_choose_one_after_the_other() {
        let start = Barrier::new(4);
        let take_a_free_cpu = || {
            start.wait();
            let others = claims("race");
            let free = (0..).map(cpu).find(|cpu| others.users_of(cpu) == [0, 0]).unwrap();
            (free.id, others.claim_cpu(&free))
        };
        let taken =
            thread::scope(|scope| [(); 4].map(|()| scope.spawn(take_a_free_cpu)).map(|run| run.join().unwrap()));
        let mut ids = taken.each_ref().map(|(id, _)| *id);
        ids.sort_unstable();
        assert_eq!(ids, [0, 2, 4, 6]);
    }

    #[test]
    fn a_run_that_was_stopped_while_it_chose_does_not_block_the_next() {
        let _stopped = claims("stopped");
        let _claim = claims("stopped").claim_cpu(&cpu(2));
        assert_eq!(claims("stopped").users_of(&cpu(2)), [1, 1]);
    }
}
