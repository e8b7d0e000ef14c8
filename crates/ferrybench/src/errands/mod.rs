//! Work that is left to other processes, because it may crash or hang: their errand in one word, and their news on
//! standard output.
//!
//! Both have to cross any launcher, which may hand the words to a shell, put labels before lines, and break long ones.

mod launch;

use std::cell::Cell;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::launch::{Launch, Stop};

const MARK: &str = "ferrybench-news:";
const LINE_BYTES: usize = 400;
/// Far above any news of ours.
const MOST_BYTES: usize = 16 << 20;
/// The time between two signs of progress while there is no news.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

thread_local! {
    static LAST_TOLD: Cell<Instant> = Cell::new(Instant::now());
}

/// Puts news together from lines, among which there may be any others.
#[derive(Default)]
struct Listener(String);

/// The words that have a subcommand run an errand.
pub(crate) fn words(subcommand: &str, errand: &impl Serialize) -> [String; 2] {
    [subcommand.into(), format!("--internal-errand={}", encode(errand))]
}

pub(crate) fn tell(news: &impl Serialize) -> io::Result<()> {
    LAST_TOLD.set(Instant::now());
    let text = encode(news) + ".";
    let mut lines = text.as_bytes().chunks(LINE_BYTES);
    lines.try_for_each(|line| io::stdout().write_all(&[MARK.as_bytes(), line, b"\n"].concat()))
}

/// Shows that data is moving during a long step, with an empty line of news. Call it as often as is convenient.
pub(crate) fn keep_alive() {
    if LAST_TOLD.get().elapsed() > KEEP_ALIVE {
        LAST_TOLD.set(Instant::now());
        // If nobody reads it, the next news ends this process.
        let _ = writeln!(io::stdout(), "{MARK}");
    }
}

impl Listener {
    fn hear<News: DeserializeOwned>(&mut self, line: &str) -> Option<News> {
        let (_, piece) = line.split_once(MARK).filter(|_| self.0.len() < MOST_BYTES)?;
        self.0.extend(piece.chars().take_while(|&c| c.is_ascii_hexdigit() || c == '.'));
        let text = self.0.strip_suffix('.')?;
        let news = decode(text);
        self.0.clear();
        news
    }
}

fn encode(value: &impl Serialize) -> String {
    hex::encode(serde_json::to_vec(value).expect("plain data"))
}

pub(crate) fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_slice(&hex::decode(text).ok()?).ok()
}
