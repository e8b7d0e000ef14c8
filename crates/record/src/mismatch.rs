//! The stored form of wrong data, and its description for the user.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A message or a buffer that failed validation. `docs/formats.md` explains how to read the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Mismatch {
    pub rank: usize,
    /// The rank whose message, block or contribution is wrong. It is `None` if the damage does not show whose it is.
    pub sender: Option<usize>,
    /// The argument of a collective or one-sided call that holds the wrong data. It is `None` for a pt2pt message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub buffer: Option<BufferRole>,
    pub size: usize,
    pub stage: String,
    pub message: u64,
    pub message_bytes: usize,
    pub offset: i64,
    pub extent: u64,
    pub bad_bytes: u64,
    pub expected: String,
    pub actual: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kind: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub evidence: String,
}

/// What a buffer is to a collective or one-sided call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum BufferRole {
    #[strum(to_string = "send buffer")]
    Send,
    #[strum(to_string = "receive buffer")]
    Receive,
    #[strum(to_string = "origin buffer")]
    Origin,
    #[strum(to_string = "result buffer")]
    Result,
    #[strum(to_string = "window")]
    Window,
    /// The call is a barrier, which has no buffer.
    None,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { rank, size, stage, message, offset, extent, bad_bytes, expected, actual, .. } = self;
        let from = self.sender.map(|sender| format!(" from rank {sender}")).unwrap_or_default();
        let what = match self.buffer {
            Some(BufferRole::None) => return write!(out, "rank {rank} left the barrier too early: {}", self.evidence),
            Some(buffer) if from.is_empty() => format!("call {message} ({stage}), {buffer}"),
            Some(buffer) => format!("call {message} ({stage}), {buffer}, data{from}"),
            None if self.message_bytes == *size => format!("message {message}{from} ({stage})"),
            None => format!("message {message}{from} (the acknowledgement of {stage})"),
        };
        let guard = if (0..self.message_bytes as i64).contains(offset) { "" } else { " (a guard byte)" };
        write!(
            out,
            "rank {rank} holds wrong data: size {size}, {what}, offset {offset}{guard}, extent {extent} B with \
             {bad_bytes} wrong, expected {expected}, actual {actual}"
        )?;
        if self.kind.is_empty() { Ok(()) } else { write!(out, ": {} ({})", self.kind, self.evidence) }
    }
}
