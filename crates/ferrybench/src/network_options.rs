//! The options that tune a path, and those of the RDMA, GDRCopy and MPI paths, which the benchmarks and the suite have in common.

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use ferrybench_harness::Plan;
use ferrybench_results::profile::Profile;
use ferrybench_transport::{GdrcopyLimits, Settings};
use itertools::Itertools;

use crate::values;

const TUNING: &str = "Tuning";
const HEADING: &str = "Network, GDRCopy and MPI";
pub(crate) const MPI_LIBRARY: &str = "mpi-library";

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct NetworkOptions {
    /// Take the limits and the chunk that ferry tune found; options override them
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(load), help_heading = TUNING)]
    profile: Option<(PathBuf, Profile)>,
    /// The longest message that auto moves across a bus with resident, and not with ipc [default: 2M; for bibw 256K]
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = TUNING)]
    kernel_limit: Option<usize>,
    /// The longest message that shm copies twice between pageable buffers [default: 8K]
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = TUNING)]
    ring_limit: Option<usize>,

    /// The RDMA adapters (NAME[:PORT]) or network interfaces of rank 0 and rank 1 [default: the nearest]
    #[arg(long, value_name = "A[,B]", value_parser = values::nics, help_heading = HEADING)]
    nic: Option<[String; 2]>,
    /// The entry of the GID table to use [default: a routable RoCE v2 one; on InfiniBand, the LID]
    #[arg(long, value_name = "N", value_parser = values::count::<0, 255>, help_heading = HEADING)]
    gid_index: Option<usize>,
    /// The traffic class of RoCE packets, which is 4 times the DSCP [default: 0]
    #[arg(long, value_name = "N", value_parser = values::count::<0, 255>, help_heading = HEADING)]
    traffic_class: Option<usize>,
    /// The service level of the packets [default: 0]
    #[arg(long, value_name = "N", value_parser = values::count::<0, 15>, help_heading = HEADING)]
    service_level: Option<usize>,
    /// Whether an adapter's writes may pass one another on the bus [default: on]
    #[arg(long, value_name = "WHETHER", ignore_case = true, help_heading = HEADING)]
    #[arg(value_parser = PossibleValuesParser::new(["on", "off"]).map(|word| word.to_lowercase()))]
    relaxed_ordering: Option<String>,
    /// The longest message that gdr does not stage [default: no limit]
    #[arg(long, value_name = "BYTES", value_parser = values::size, help_heading = HEADING)]
    gdr_limit: Option<usize>,
    /// The longest messages that gdrcopy reads from a GPU and writes to one [default: 2K:64K]
    #[arg(long, value_name = "BYTES|READ:WRITE", value_parser = values::gdrcopy_limits, help_heading = HEADING)]
    gdrcopy_limit: Option<GdrcopyLimits>,
    /// Where libgdrapi.so is [default: on the library path]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    gdrcopy_library: Option<PathBuf>,
    /// The library that transport mpi loads [default: the launcher's]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub(crate) mpi_library: Option<PathBuf>,
}

impl NetworkOptions {
    /// The default settings, with these.
    pub(crate) fn settings(&self) -> Settings {
        let usual = Settings::default();
        let tuned = self.profile.as_ref().map(|(_, profile)| profile.settings).unwrap_or_default();
        let gdrcopy_limits = GdrcopyLimits {
            read: tuned.gdrcopy_read_limit.unwrap_or(usual.gdrcopy_limits.read),
            write: tuned.gdrcopy_write_limit.unwrap_or(usual.gdrcopy_limits.write),
        };
        Settings {
            profile: self.profile.as_ref().map(|(path, profile)| profile.describe(&path.to_string_lossy())),
            chunk: tuned.chunk.unwrap_or(usual.chunk),
            kernel_limit: self.kernel_limit.or(tuned.kernel_limit),
            two_way_kernel_limit: self.kernel_limit.or(tuned.bibw_kernel_limit),
            ring_limit: self.ring_limit.or(tuned.ring_limit),
            nics: self.nic.iter().flatten().cloned().collect(),
            gid_index: self.gid_index.map(|index| index as u8),
            traffic_class: self.traffic_class.map(|class| class as u8),
            service_level: self.service_level.map(|level| level as u8),
            relaxed_ordering: self.relaxed_ordering.as_ref().map_or(usual.relaxed_ordering, |word| word == "on"),
            gdr_limit: self.gdr_limit.or(tuned.gdr_limit),
            gdrcopy_limits: self.gdrcopy_limit.unwrap_or(gdrcopy_limits),
            gdrcopy_library: self.gdrcopy_library.clone(),
            ..usual
        }
    }

    /// Those that are the same on every rank, by name.
    pub(crate) fn shared(&self) -> [(&'static str, Option<String>); 9] {
        [
            ("kernel-limit", self.kernel_limit.map(|limit| limit.to_string())),
            ("ring-limit", self.ring_limit.map(|limit| limit.to_string())),
            ("nic", self.nic.as_ref().map(|names| names.join(","))),
            ("gid-index", self.gid_index.map(|index| index.to_string())),
            ("traffic-class", self.traffic_class.map(|class| class.to_string())),
            ("service-level", self.service_level.map(|level| level.to_string())),
            ("relaxed-ordering", self.relaxed_ordering.clone()),
            ("gdr-limit", self.gdr_limit.map(|limit| limit.to_string())),
            ("gdrcopy-limit", self.gdrcopy_limit.map(|limits| limits.to_string())),
        ]
    }

    /// What a profile sets, which has to be the same on every rank too, wherever its file is.
    pub(crate) fn profile_term(&self) -> (&'static str, Option<String>) {
        let set = |profile: &Profile| {
            profile
                .settings
                .named()
                .into_iter()
                .filter_map(|(name, bytes)| Some(format!("{name} {}", bytes?)))
                .join(", ")
        };
        ("profile", self.profile.as_ref().map(|(_, profile)| set(profile)))
    }

    /// The rest, which name files and so may differ from node to node, by name.
    pub(crate) fn files(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let profile = self.profile.as_ref().map(|(path, _)| path);
        let files = [
            ("gdrcopy-library", self.gdrcopy_library.as_ref()),
            (MPI_LIBRARY, self.mpi_library.as_ref()),
            ("profile", profile),
        ];
        files.into_iter().filter_map(|(name, path)| Some((name, path?)))
    }

    /// Those as words of a command line, which may be one for MPI.
    pub(crate) fn own_words(&self, is_mpi: bool) -> impl Iterator<Item = OsString> {
        self.files()
            .filter(move |&(name, _)| is_mpi || name != MPI_LIBRARY)
            .flat_map(|(name, path)| [format!("--{name}").into(), path.into()])
    }
}

fn load(path: PathBuf) -> Result<(PathBuf, Profile), String> {
    if path.metadata().is_ok_and(|about| !about.is_file()) {
        return Err("it has to be a plain file, since each rank reads it".into());
    }
    let file = File::open(&path).map_err(|error| error.to_string())?;
    Ok((path, Profile::read(file, Plan::MAX_SIZE)?))
}
