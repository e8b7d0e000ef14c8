//! The bundle of `ferry doctor --bundle`: one archive with everything that a vendor's support asks for. It holds the
//! facts, their diagnosis, what else is known about each rank's software and kernel log, and the user's results.
//! `docs/formats.md` lists its files.

mod archive;
mod devices;
pub mod kernel_log;
pub mod libraries;
mod results;
mod settings;
mod text;

use std::io::{self, Read, Write};

use ferrybench_record::origin::CommandRecord;
use serde::{Deserialize, Serialize};

use self::kernel_log::KernelLog;
pub use self::results::NamedResults;
use crate::Diagnosis;
use crate::facts::Facts;

const FACTS_FILE: &str = "facts.json";
const SUMMARY_FILE: &str = "summary.txt";

/// What a bundle holds besides the facts.
pub struct Bundle {
    /// The doctor's own command line and job.
    pub command: CommandRecord,
    /// The software of each rank that has reported, in the order of the ranks.
    pub ranks: Vec<RankSoftware>,
    /// The kernel log of each node that has reported.
    pub kernel_logs: Vec<KernelLog>,
    /// The results that the user named.
    pub results: NamedResults,
}

/// The libraries and the settings of one rank.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RankSoftware {
    host: String,
    /// The heading of a section, and one line in it.
    lines: Vec<(String, String)>,
    /// What could not be read, and why.
    unread: Vec<(String, String)>,
}

/// What `ferry doctor --from` reads.
pub struct SavedFacts {
    /// The facts of the file or of the bundle.
    pub facts: Facts,
    /// The sanitized text of a bundle's summary.
    pub summary: Option<String>,
}

impl RankSoftware {
    /// Reads the settings of this process and its node.
    pub fn with_settings() -> Self {
        let mut software = Self { host: host_name(), ..Self::default() };
        settings::add_to(&mut software);
        software
    }

    /// Adds the version of a library, or the reason why it is not known.
    pub fn add_library(&mut self, name: &str, version: Result<String, String>) {
        match version {
            Ok(version) => self.lines.push((text::VERSIONS.into(), format!("{name}: {version}"))),
            Err(why) => self.unread.push((format!("the version of {name}"), why)),
        }
    }
}

impl Bundle {
    /// Writes the archive.
    pub fn write(&self, facts: &Facts, out: &mut dyn Write) -> io::Result<()> {
        let (mut findings, mut json) = (Vec::new(), Vec::new());
        Diagnosis::of(facts).write(&mut findings)?;
        facts.write(&mut json)?;
        let own = [
            (SUMMARY_FILE, text::summary(self, facts).into_bytes()),
            ("findings.txt", findings),
            ("devices.txt", devices::describe(facts).into_bytes()),
            ("software.txt", text::software(self, facts).into_bytes()),
            ("kernel-log.txt", text::kernel_logs(&self.kernel_logs).into_bytes()),
            (FACTS_FILE, json),
        ];
        let own = own.iter().map(|(name, bytes)| (*name, &bytes[..]));
        let results = self.results.files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..]));
        let directory = format!("ferry-bundle-{}", facts.started.replace(':', ""));
        archive::write(&directory, own.chain(results), out)
    }
}

impl SavedFacts {
    /// Reads a bundle or a facts file, whichever `input` is. Nothing is extracted to disk.
    pub fn read(input: impl Read) -> Result<Self, String> {
        archive::read(input)
    }
}

/// Returns the name of this node, as the facts have it.
fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}
