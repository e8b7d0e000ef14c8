//! What a file says of how a curve was measured, as far as that bears on its causes.

use itertools::Itertools;

use crate::buffers;
use crate::series::Series;
use crate::table::{Fact, UNKNOWN};

/// OSU's and ours.
const USUAL_WINDOW: u32 = 64;

pub(super) struct Setting<'a>(pub(super) &'a Series<'a>);

impl Setting<'_> {
    /// A table that names no transport is somebody else's, and so most likely an MPI's.
    pub(super) fn is_mpi(&self) -> bool {
        self.0.fact(Fact::Transport).is_none_or(|transport| ["mpi", UNKNOWN].contains(&transport))
    }

    pub(super) fn may_use_gpu(&self) -> bool {
        self.0.buffers != "H H"
    }

    pub(super) fn uses_gpu(&self) -> bool {
        self.may_use_gpu() && self.0.buffers != UNKNOWN
    }

    pub(super) fn may_use_host(&self) -> bool {
        self.0.buffers == UNKNOWN || self.0.buffers.split(' ').any(|place| place == "H")
    }

    pub(super) fn is_between_nodes(&self) -> bool {
        self.0.fact(Fact::Host).is_some_and(|hosts| hosts.contains(" and "))
    }

    /// OSU does not say.
    pub(super) fn may_cross_nodes(&self) -> bool {
        self.is_between_nodes() || (self.is_mpi() && self.0.fact(Fact::Window).and(self.0.fact(Fact::Host)).is_none())
    }

    pub(super) fn is_over_tcp(&self, size: usize) -> bool {
        self.takes(size, "tcp") || self.0.fact(Fact::Link) == Some("tcp")
    }

    pub(super) fn is_managed(&self) -> bool {
        self.0.buffers.contains('M')
    }

    pub(super) fn is_time_sliced(&self) -> bool {
        self.0.shares_gpu() && self.0.fact(Fact::Mps) != Some("on")
    }

    /// Whether the file leaves it open.
    pub(super) fn may_be_time_sliced(&self) -> bool {
        ["D D", UNKNOWN].contains(&self.0.buffers) && self.0.fact(Fact::Gpus).is_none()
    }

    pub(super) fn shares_cpu(&self) -> bool {
        !self.is_between_nodes() && self.0.fact(Fact::Binding).is_some_and(|cpus| !cpus.split(" and ").all_unique())
    }

    pub(super) fn is_pageable(&self) -> bool {
        self.0.fact(Fact::HostMemory) == Some("pageable")
    }

    pub(super) fn window(&self) -> f64 {
        self.0.fact(Fact::Window).and_then(|window| window.parse().ok()).unwrap_or(USUAL_WINDOW).max(1).into()
    }

    /// One of our transports, if the file names it.
    pub(super) fn path(&self, size: usize) -> Option<String> {
        self.0.path(size, 0).filter(|path| path != "mpi" && path.chars().all(|c| c.is_ascii_lowercase()))
    }

    pub(super) fn takes(&self, size: usize, transport: &str) -> bool {
        self.path(size).as_deref() == Some(transport)
    }

    /// Whether CPUs of one node copy both sizes in the same way, so that only their caches can set them apart.
    pub(super) fn copies_alike(&self, sizes: [usize; 2]) -> bool {
        let by_cpu = |transport| sizes.iter().all(|&size| self.takes(size, transport));
        !self.is_between_nodes() && self.may_use_host() && ["shm", "staged", "tcp"].into_iter().any(by_cpu)
    }

    /// What starts two ranks as these were started, with a space after it.
    pub(super) fn launcher(&self) -> &'static str {
        if self.is_mpi() || self.is_between_nodes() { "mpirun -np 2 " } else { "" }
    }

    /// Our twin of the benchmark, for as many ranks. Nothing in it is text from a file.
    pub(super) fn ours(&self, options: &str) -> String {
        let pairs = self.0.fact(Fact::Pairs).and_then(|pairs| pairs.parse::<u16>().ok()).filter(|&pairs| pairs > 1);
        let ranks = pairs.filter(|_| self.0.kind.has_pairs()).map(|pairs| 2 * u32::from(pairs));
        match (ranks, self.launcher()) {
            (None, launcher) => format!("{launcher}{}", self.program(options)),
            (Some(ranks), "") => self.program(&format!("--ranks {ranks} {options}")),
            (Some(ranks), _) => format!("mpirun -np {ranks} {}", self.program(options)),
        }
    }

    /// The same over the transport that was measured, with further options.
    pub(super) fn again(&self, options: &str) -> String {
        let word = |fact| self.0.fact(fact).filter(|word| word.chars().all(|c| c.is_ascii_alphanumeric()));
        let own = [
            (
                "transport",
                if self.is_mpi() { Some("mpi") } else { word(Fact::Transport).filter(|&name| name != "auto") },
            ),
            ("link", word(Fact::Link).filter(|&link| link != "shm")),
            (
                "host-memory",
                word(Fact::HostMemory)
                    .filter(|_| self.is_pageable() && !self.is_mpi() && !options.contains("--host-memory")),
            ),
        ];
        let own: String = own.into_iter().filter_map(|(name, value)| Some(format!("--{name} {} ", value?))).collect();
        self.ours(&(own + options))
    }

    pub(super) fn program(&self, options: &str) -> String {
        let window = (!self.0.kind.is_time() && self.window() != f64::from(USUAL_WINDOW))
            .then(|| format!(" -W {}", self.window()));
        let apart = if self.is_between_nodes() { " --require distinct-nodes" } else { "" };
        format!("ferry_{} {options}{}{apart} {}", self.0.kind, window.unwrap_or_default(), self.buffers())
    }

    /// Those of a file that does not name them are taken to be on GPUs.
    pub(super) fn buffers(&self) -> String {
        buffers::pair(self.0.buffers).unwrap_or("D D".into())
    }
}
