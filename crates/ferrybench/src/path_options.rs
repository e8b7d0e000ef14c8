//! The options that choose a path and place the ranks, which the benchmarks and the matrix have in common.

use std::time::Duration;

use ferrybench_harness::{HostMemory, Location, Plan, Site};
use ferrybench_transport::{Fault, HostLink, MPI, Settings};

use crate::network_options::NetworkOptions;
use crate::values::{self, DEFAULT_TIMEOUT, PerRank, named};
use crate::{fault, osu_name};

const PATH: &str = "Transport";
pub(crate) const PLACE: &str = "Placement";

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct PathOptions {
    /// How the bytes move [default: FERRY_TRANSPORT, or else auto; mpi under one of OSU's names]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = values::transport(), help_heading = PATH)]
    transport: Option<String>,
    /// The size of the chunks that staged pipelines [default: 2M]
    #[arg(long, value_name = "BYTES", value_parser = values::chunk, help_heading = PATH)]
    chunk: Option<usize>,
    /// What carries those chunks between the ranks [default: the first of these that works]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    #[arg(value_parser = named::<HostLink>(), help_heading = PATH)]
    link: Option<HostLink>,
    /// The kind of H buffers [default: pinned, but for mpi pageable, as in OSU]
    #[arg(long, value_name = "KIND", ignore_case = true, value_parser = named::<HostMemory>(), help_heading = PATH)]
    host_memory: Option<HostMemory>,
    /// Give up after this long without progress
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT.as_secs().to_string())]
    #[arg(value_parser = values::seconds, help_heading = PATH)]
    pub(crate) timeout: Duration,
    /// Plant a fault, to test the checks; `ferry verify --help` lists them
    #[arg(long, value_name = "FAULT", value_parser = fault::parse, help_heading = PATH)]
    inject: Option<Fault>,

    /// The GPU of each rank [default: the local rank modulo their count]
    #[arg(long, value_name = "A,B", value_parser = values::for_each_rank, help_heading = PLACE)]
    gpus: Option<PerRank>,
    /// The CPU of each rank [default: distinct cores near their GPUs]
    #[arg(long, value_name = "A,B", value_parser = values::for_each_rank, help_heading = PLACE)]
    cpus: Option<PerRank>,
}

impl PathOptions {
    pub(crate) fn choose(&self, buffers: [Location; 2], network: &NetworkOptions) -> Result<(Site, Settings), String> {
        let transport = self.transport.clone().map_or_else(values::transport_variable, |name| Ok(Some(name)))?;
        let transport = transport.or(osu_name::get().map(|_| MPI.into())).unwrap_or(Settings::default().transport);
        let host_memory = self.host_memory.unwrap_or(HostMemory::usual(&transport));
        let tuned = network.settings();
        Ok((
            Site { buffers, host_memory, gpus: self.gpus.clone(), cpus: self.cpus.clone(), require: Vec::new() },
            Settings {
                transport,
                chunk: self.chunk.unwrap_or(tuned.chunk),
                link: self.link,
                fault: self.inject,
                ..tuned
            },
        ))
    }

    /// How many ranks there are to be, if its lists say so or that has been `asked` for.
    pub(crate) fn ranks(&self, asked: Option<usize>) -> Result<Option<usize>, String> {
        let mut lists = [("--gpus", &self.gpus), ("--cpus", &self.cpus)].into_iter();
        lists.try_fold(asked, |ranks, (option, list)| match (ranks, list.as_ref().map(Vec::len)) {
            (Some(ranks), Some(listed)) if listed != ranks => {
                Err(format!("{option} takes one number for each of {ranks} ranks, and has {listed}"))
            }
            (_, Some(listed)) if listed > Plan::MAX_RANKS => {
                Err(format!("{option} is for more than {} ranks", Plan::MAX_RANKS))
            }
            (ranks, listed) => Ok(ranks.or(listed)),
        })
    }
}
