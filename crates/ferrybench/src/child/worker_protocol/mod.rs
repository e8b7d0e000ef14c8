//! The protocol between a supervisor and a worker, which is a child process that does work that may crash or hang. The
//! request is one command-line argument, and the worker replies with events on standard output.
//!
//! Both are hex-encoded JSON, because they must pass through any launcher. A launcher may hand the arguments to a
//! shell, prefix output lines with labels, and split long lines.

mod worker;

use std::cell::Cell;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::worker::{Worker, WorkerFailure};

/// The text that starts the protocol part of a line. The last line of an event ends with a period.
const LINE_PREFIX: &str = "ferrybench-news:";
/// The most hex digits on one line.
const LINE_BYTES: usize = 400;
/// The most hex digits that are buffered for one event. Real events are far smaller.
const MAX_EVENT_BYTES: usize = 16 << 20;
/// The interval between keep-alive lines while the worker has no event to send.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

thread_local! {
    static LAST_EMIT: Cell<Instant> = Cell::new(Instant::now());
}

/// Reassembles events from lines of output, and ignores lines that are not part of the protocol.
#[derive(Default)]
struct EventDecoder(String);

/// Returns the arguments that make `subcommand` run `request` as a worker.
pub(crate) fn request_args(subcommand: &str, request: &impl Serialize) -> [String; 2] {
    [subcommand.into(), format!("--internal-errand={}", encode(request))]
}

/// Sends an event to the supervisor on standard output.
pub(crate) fn emit(event: &impl Serialize) -> io::Result<()> {
    LAST_EMIT.set(Instant::now());
    let text = encode(event) + ".";
    let mut lines = text.as_bytes().chunks(LINE_BYTES);
    lines.try_for_each(|line| io::stdout().write_all(&[LINE_PREFIX.as_bytes(), line, b"\n"].concat()))
}

/// Sends an empty protocol line to show that a long step is making progress. Calls are rate-limited, so it may be
/// called often.
pub(crate) fn keep_alive() {
    if LAST_EMIT.get().elapsed() > KEEP_ALIVE_INTERVAL {
        LAST_EMIT.set(Instant::now());
        // If the supervisor is gone, the next event fails and ends this process.
        let _ = writeln!(io::stdout(), "{LINE_PREFIX}");
    }
}

impl EventDecoder {
    /// Consumes one line, and returns the event that it completes, if any.
    fn push_line<Event: DeserializeOwned>(&mut self, line: &str) -> Option<Event> {
        let (_, piece) = line.split_once(LINE_PREFIX).filter(|_| self.0.len() < MAX_EVENT_BYTES)?;
        self.0.extend(piece.chars().take_while(|&c| c.is_ascii_hexdigit() || c == '.'));
        let text = self.0.strip_suffix('.')?;
        let event = decode(text);
        self.0.clear();
        event
    }
}

fn encode(value: &impl Serialize) -> String {
    hex::encode(serde_json::to_vec(value).expect("plain data"))
}

/// Decodes a request or an event. Returns `None` if `text` is not a valid encoding of `T`.
pub(crate) fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_slice(&hex::decode(text).ok()?).ok()
}
