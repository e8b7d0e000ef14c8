//! The profile file, which stores the protocol thresholds and the staging chunk size that `ferry tune` found best on a
//! machine. `docs/formats.md` describes each field.
//!
//! Every later release must be able to read the profiles that this release writes.
#![allow(missing_docs)]

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use crate::json_format::JsonFormat;
use crate::text::sanitize;

const FORMAT: JsonFormat =
    JsonFormat { name: "ferrybench-profile", version: 1, description: "a profile from ferry tune", max_bytes: 1 << 20 };

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    format: String,
    format_version: u64,
    /// The hosts and GPUs on which the settings were tuned.
    pub machine: String,
    pub started: String,
    pub not_a_result: Option<String>,
    pub settings: TunedSettings,
}

/// The tuned settings, in bytes. Each `_limit` is the threshold of a protocol switch. A setting that is `None` keeps
/// its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct TunedSettings {
    pub kernel_limit: Option<usize>,
    pub bibw_kernel_limit: Option<usize>,
    pub ring_limit: Option<usize>,
    pub chunk: Option<usize>,
    pub gdr_limit: Option<usize>,
    pub gdrcopy_read_limit: Option<usize>,
    pub gdrcopy_write_limit: Option<usize>,
}

impl Profile {
    pub fn new(machine: String, started: String, not_a_result: Option<String>, settings: TunedSettings) -> Self {
        Self { format: FORMAT.name.into(), format_version: FORMAT.version, machine, started, not_a_result, settings }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *out, self)?;
        writeln!(out)
    }

    /// Reads a profile. Rejects it if a setting is above `max_bytes` or the chunk size is 0.
    pub fn read(input: impl Read, max_bytes: usize) -> Result<Self, String> {
        let profile: Self = FORMAT.read(input)?;
        match profile.settings.by_key().into_iter().find(|(_, bytes)| bytes.is_some_and(|bytes| bytes > max_bytes)) {
            Some((name, _)) => Err(format!("its {name} is above the limit of {}G", max_bytes >> 30)),
            None if profile.settings.chunk == Some(0) => Err("its chunk needs at least one byte".into()),
            None => Ok(profile),
        }
    }

    /// Returns the description of this profile that a run's record stores. `file` is the profile's file name.
    pub fn describe(&self, file: &str) -> String {
        let disclaimer = self.not_a_result.as_ref().map(|why| format!(", where {why}")).unwrap_or_default();
        sanitize(&format!("{file}, tuned at {} on {}{disclaimer}", self.started, self.machine))
    }
}

impl TunedSettings {
    /// Returns each setting with its key in the profile file.
    pub fn by_key(&self) -> [(&'static str, Option<usize>); 7] {
        [
            ("kernel-limit", self.kernel_limit),
            ("bibw-kernel-limit", self.bibw_kernel_limit),
            ("ring-limit", self.ring_limit),
            ("chunk", self.chunk),
            ("gdr-limit", self.gdr_limit),
            ("gdrcopy-read-limit", self.gdrcopy_read_limit),
            ("gdrcopy-write-limit", self.gdrcopy_write_limit),
        ]
    }
}
