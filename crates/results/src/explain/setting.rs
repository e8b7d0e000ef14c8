//! What a file says of how a curve was measured, as far as that bears on its causes.

use itertools::Itertools;

use crate::buffers;
use crate::series::Series;
use crate::table::{Accelerator, Fact, UNKNOWN};

/// OSU's and ours.
const USUAL_WINDOW: u32 = 64;

pub(super) struct Setting<'a>(pub(super) &'a Series<'a>);

impl Setting<'_> {
    /// A table that names no transport is somebody else's, and so most likely an MPI's.
    pub(super) fn is_mpi(&self) -> bool {
        self.0.fact(Fact::Transport).is_none_or(|transport| ["mpi", UNKNOWN].contains(&transport))
    }

    /// Whether ferrybench measured it, and so has said where and how. A command line of OSU's may state a host too.
    pub(super) fn is_ours(&self) -> bool {
        let is_osus = self.0.fact(Fact::Checked).is_some_and(|checked| ["none", "validation"].contains(&checked));
        !is_osus && self.0.fact(Fact::Window).and(self.0.fact(Fact::Host)).is_some()
    }

    /// The kind of its GPUs, if they are not NVIDIA's.
    pub(super) fn other_gpus(&self) -> Option<Accelerator> {
        self.0.tables[0].accelerator.filter(|&accelerator| accelerator != Accelerator::Cuda)
    }

    pub(super) fn may_use_cuda(&self) -> bool {
        self.may_use_gpu() && self.other_gpus().is_none()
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
        let names_several = || self.0.fact(Fact::Host).is_some_and(|hosts| hosts.contains(" and "));
        self.0.fact(Fact::Nodes).map_or_else(names_several, |nodes| nodes != "1")
    }

    /// OSU does not say, though its command line may.
    pub(super) fn may_cross_nodes(&self) -> bool {
        self.is_between_nodes() || (self.is_mpi() && !self.is_ours() && self.0.fact(Fact::Nodes).is_none())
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
        let is_placed = self.is_between_nodes() || self.0.fact(Fact::Gpus).is_some();
        ["D D", UNKNOWN].contains(&self.0.buffers) && self.may_use_cuda() && !is_placed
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

    /// The benchmark again, for as many ranks. Nothing in it is text from a file.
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
                if self.is_mpi() {
                    self.other_gpus().is_none().then_some("mpi")
                } else {
                    word(Fact::Transport).filter(|&name| name != "auto")
                },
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

    /// The benchmark over the user's MPI, without its launcher.
    pub(super) fn program_over_mpi(&self, options: &str) -> String {
        self.program(&if self.other_gpus().is_some() { options.into() } else { format!("--transport mpi {options}") })
    }

    /// Our twin of the benchmark, or OSU's own where ours cannot use the GPUs.
    pub(super) fn program(&self, options: &str) -> String {
        let window = (!self.0.kind.is_time() && self.window() != f64::from(USUAL_WINDOW))
            .then(|| format!(" -W {}", self.window()));
        let (suite, placement) = match self.other_gpus() {
            Some(Accelerator::Rocm) => ("osu", " -d rocm"),
            Some(_) => ("osu", " -d sycl"),
            None => ("ferry", if self.is_between_nodes() { " --require distinct-nodes" } else { "" }),
        };
        format!("{suite}_{} {options}{}{placement} {}", self.0.kind, window.unwrap_or_default(), self.buffers())
    }

    /// Those of a file that does not name them are taken to be on GPUs.
    pub(super) fn buffers(&self) -> String {
        buffers::pair(self.0.buffers).unwrap_or("D D".into())
    }
}
