//! A profile: the settings that `ferry tune` found best on a machine. `docs/formats.md` explains each field.
//!
//! Every later release has to open what this one writes.
#![allow(missing_docs)]

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use crate::read::Format;
use crate::text::clean;

const FORMAT: Format =
    Format { name: "ferrybench-profile", version: 1, title: "a profile of ferry tune", most_bytes: 1 << 20 };

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    format: String,
    format_version: u64,
    /// The hosts and GPUs that it was measured on.
    pub machine: String,
    pub started: String,
    pub not_a_result: Option<String>,
    pub settings: Limits,
}

/// In bytes. Those that are absent keep their usual values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Limits {
    pub kernel_limit: Option<usize>,
    pub bibw_kernel_limit: Option<usize>,
    pub ring_limit: Option<usize>,
    pub chunk: Option<usize>,
    pub gdr_limit: Option<usize>,
    pub gdrcopy_read_limit: Option<usize>,
    pub gdrcopy_write_limit: Option<usize>,
}

impl Profile {
    pub fn new(machine: String, started: String, not_a_result: Option<String>, settings: Limits) -> Self {
        Self { format: FORMAT.name.into(), format_version: FORMAT.version, machine, started, not_a_result, settings }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *out, self)?;
        writeln!(out)
    }

    /// Refuses a setting above `most` bytes.
    pub fn read(input: impl Read, most: usize) -> Result<Self, String> {
        let profile: Self = FORMAT.read(input)?;
        match profile.settings.named().into_iter().find(|(_, bytes)| bytes.is_some_and(|bytes| bytes > most)) {
            Some((name, _)) => Err(format!("its {name} is above the limit of {}G", most >> 30)),
            None if profile.settings.chunk == Some(0) => Err("its chunk needs at least one byte".into()),
            None => Ok(profile),
        }
    }

    /// What a record says of it, given the name of its file.
    pub fn describe(&self, file: &str) -> String {
        let disclaimer = self.not_a_result.as_ref().map(|why| format!(", where {why}")).unwrap_or_default();
        clean(&format!("{file}, tuned at {} on {}{disclaimer}", self.started, self.machine))
    }
}

impl Limits {
    /// By the names that the file has for them.
    pub fn named(&self) -> [(&'static str, Option<usize>); 7] {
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
