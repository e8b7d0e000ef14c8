//! The events (results, failures and keep-alives) that a child process sends to its supervisor, the process that
//! started it. Also encodes the request that tells a worker, such as a child of `ferry verify`, what to do.
//!
//! Both are hex-encoded JSON, because they must pass through any launcher. A launcher may hand the arguments to a
//! shell, prefix output lines with labels, split long lines, and interleave the lines of different ranks.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::process;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::respawn;
use crate::shutdown::{Exit, Failure, failure, lock};

/// The marker of an event in the output. An event is sent as one or more lines of the form `ferrybench-event:ID:HEX`,
/// where the random ID identifies the lines that belong together. Its last line ends with a period.
const LINE_PREFIX: &str = "ferrybench-event:";
/// The most hex digits on one line.
const LINE_BYTES: usize = 400;
/// The interval between keep-alive events while a worker has nothing else to send.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// Where this process sends its events. It is unset if the process has no supervisor that reads them.
static EVENT_WRITER: OnceLock<Mutex<Box<dyn Write + Send>>> = OnceLock::new();

thread_local! {
    static LAST_SENT: Cell<Instant> = Cell::new(Instant::now());
}

/// A message from a rank in a child process to the supervisor.
#[derive(Serialize, Deserialize)]
pub(super) enum Event<T> {
    /// A result, whose type depends on the command.
    Output(T),
    /// A long step is making progress.
    KeepAlive,
    /// The rank has printed this failure on its standard error.
    Failed(Failure),
}

/// Opens the journal (an in-memory file for events), if the supervisor has passed one to this process, and sends all
/// later events to it.
pub(crate) fn open_journal() -> io::Result<()> {
    if let Some(path) = respawn::journal_path().filter(|_| EVENT_WRITER.get().is_none()) {
        set_event_writer(File::options().append(true).open(path)?);
    }
    Ok(())
}

/// Returns the arguments that make `subcommand` run `request` as a worker.
pub(crate) fn request_args(subcommand: &str, request: &impl Serialize) -> [String; 2] {
    [subcommand.into(), format!("--internal-request={}", encode(request))]
}

/// Decodes a worker's request, and sends all later events to standard output. Returns `None` if it is invalid.
pub(crate) fn accept_request<T: DeserializeOwned>(encoded: &str) -> Option<T> {
    set_event_writer(io::stdout());
    decode(encoded)
}

fn set_event_writer(carrier: impl Write + Send + 'static) {
    EVENT_WRITER.get_or_init(|| Mutex::new(Box::new(carrier)));
    failure::forward_to(send_failure);
}

/// Sends `failure` to the supervisor, if there is one. If that fails, the supervisor still sees the exit code.
pub(crate) fn send_failure(failure: &Failure) {
    let _ = open_journal().and_then(|()| send(&Event::<()>::Failed(failure.clone())));
}

/// Sends a worker's result. The write fails only if the supervisor is gone, and this process then exits.
pub(crate) fn emit(output: impl Serialize) {
    if send(&Event::Output(output)).is_err() {
        process::exit(Exit::RuntimeError as i32);
    }
}

/// Shows the supervisor that a long step is making progress. Calls are rate-limited, so it may be called often.
pub(crate) fn keep_alive() {
    if LAST_SENT.get().elapsed() > KEEP_ALIVE_INTERVAL {
        // If the supervisor is gone, the next result ends this process.
        let _ = send(&Event::<()>::KeepAlive);
    }
}

/// Sends `event` to the supervisor, if there is one.
pub(super) fn send(event: &Event<impl Serialize>) -> io::Result<()> {
    LAST_SENT.set(Instant::now());
    EVENT_WRITER.get().map_or(Ok(()), |carrier| lock(carrier).write_all(&to_lines(event)?))
}

fn to_lines(event: &Event<impl Serialize>) -> io::Result<Vec<u8>> {
    // fastrand seeds itself from the clock, so it can give the same ID to ranks that send at the same moment.
    let id = getrandom::u32().map_err(io::Error::other)?;
    let (prefix, text) = (format!("{LINE_PREFIX}{id:x}:"), encode(event) + ".");
    let lines = text.as_bytes().chunks(LINE_BYTES).flat_map(|piece| [prefix.as_bytes(), piece, b"\n"]);
    Ok(lines.collect::<Vec<_>>().concat())
}

/// Returns the events in `input`. Skips other lines, unfinished events, and events of more than `max_bytes` hex digits.
pub(super) fn read<T: DeserializeOwned>(input: impl Read, max_bytes: usize) -> impl Iterator<Item = Event<T>> {
    let mut unfinished = HashMap::<String, String>::new();
    lines(input).filter_map(move |line| {
        let (id, piece) = line.rsplit_once(LINE_PREFIX)?.1.split_once(':')?;
        let text = Some(unfinished.entry(id.into()).or_default()).filter(|text| text.len() < max_bytes)?;
        text.extend(piece.chars().take_while(|&c| c.is_ascii_hexdigit() || c == '.'));
        let event = decode(text.strip_suffix('.')?);
        unfinished.remove(id);
        event
    })
}

/// Returns the trimmed lines of a child's output, which need not be UTF-8.
pub(super) fn lines(input: impl Read) -> impl Iterator<Item = String> {
    BufReader::new(input).split(b'\n').map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).trim().into())
}

fn encode(value: &impl Serialize) -> String {
    hex::encode(serde_json::to_vec(value).expect("plain data"))
}

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_slice(&hex::decode(text).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn failures_survive_a_launcher_that_labels_and_interleaves_lines() {
        let sent = [Failure::usage("a\n".repeat(300)), Failure::unavailable("error: b".repeat(300))];
        let [first, second] = sent.clone().map(|failure| {
            // Two ranks that fail at the same moment can have the same seed.
            fastrand::seed(1);
            to_lines(&Event::<()>::Failed(failure)).unwrap()
        });
        let output = lines(&*first).interleave(lines(&*second)).join("\r\nnoise\n[1,0]<stdout>: ");
        let failure = |event| if let Event::<()>::Failed(failure) = event { Some(failure) } else { None };
        assert_eq!(read(output.as_bytes(), usize::MAX).filter_map(failure).collect_vec(), sent);
    }
}
