//! Reads versioned JSON files, such as tuning profiles and the facts of `ferry doctor`. Each is one JSON object with
//! the keys `format` and `format_version`.

use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::decode;
use crate::text::clean;

/// The description of one versioned JSON file format.
pub struct Format {
    /// The value of the `format` key.
    pub name: &'static str,
    /// The newest `format_version` that this release reads.
    pub version: u64,
    /// How error messages describe such a file, for example `a profile of ferry tune`.
    pub title: &'static str,
    /// The largest accepted file size, in bytes of UTF-8.
    pub most_bytes: u64,
}

/// The keys that every version has. They are checked before the rest of the file is parsed.
#[derive(Deserialize)]
struct Envelope {
    format: Option<String>,
    format_version: Option<u64>,
}

impl Format {
    /// Parses a file of this format, of any version up to the newest. The error is a message for the user.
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
