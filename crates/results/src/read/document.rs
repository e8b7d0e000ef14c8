//! A file that is one JSON object, which names its format and that format's version.

use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::decode;
use crate::text::clean;

/// A kind of such files.
pub struct Format {
    /// What they have as their `format`.
    pub name: &'static str,
    /// The newest `format_version`.
    pub version: u64,
    /// What users call one, such as `a profile of ferry tune`.
    pub title: &'static str,
    /// The length of the longest.
    pub most_bytes: u64,
}

/// What a file of any version has.
#[derive(Deserialize)]
struct Envelope {
    format: Option<String>,
    format_version: Option<u64>,
}

impl Format {
    /// Reads what any release up to this one has written, or says what is wrong with it.
    pub fn read<T: DeserializeOwned>(&self, input: impl Read) -> Result<T, String> {
        let (mut text, newest) = (Vec::new(), self.version);
        decode(input).take(self.most_bytes + 1).read_to_end(&mut text).map_err(|error| error.to_string())?;
        if text.len() as u64 > self.most_bytes {
            return Err(format!("it is longer than the limit of {} MiB", self.most_bytes >> 20));
        }
        let foreign = || format!("it is not {}", self.title);
        let damaged = |error: serde_json::Error| {
            clean(&format!("it is {}: {error}", if error.is_eof() { "cut short" } else { "damaged" }))
        };
        if text.trim_ascii().is_empty() {
            return Err("it is empty".into());
        } else if !text.trim_ascii_start().starts_with(b"{") {
            return Err(foreign());
        }
        let Envelope { format, format_version } = serde_json::from_slice(&text).map_err(damaged)?;
        match (format.as_deref(), format_version) {
            (Some(name), Some(version @ 1..)) if name == self.name && version <= newest => {
                serde_json::from_slice(&text).map_err(damaged)
            }
            (Some(name), Some(version @ 1..)) if name == self.name => Err(format!(
                "it has format version {version}, and this ferrybench reads up to {newest}; use a newer release"
            )),
            (Some("ferrybench"), _) => Err(foreign() + ", but holds results; ferry explain reads those"),
            _ => Err(foreign()),
        }
    }
}
