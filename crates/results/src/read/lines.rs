//! The lines of a log, in memory that does not grow with their length.

use std::io::{self, BufRead};
use std::str::Utf8Error;

/// The rest of a longer line is dropped. A whole table that a terminal has joined into one line is shorter.
const LONGEST: usize = 64 << 10;

pub(super) struct Lines<R> {
    input: R,
    line: Vec<u8>,
    /// Of the last line, from 1.
    pub(super) number: usize,
    /// Whether the file ended within it.
    pub(super) cut: bool,
}

impl<R: BufRead> Lines<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0, cut: false }
    }

    /// Reads up to LF, CRLF or a bare CR, such as progress bars write. Returns false at the end.
    pub(super) fn advance(&mut self) -> io::Result<bool> {
        self.line.clear();
        self.number += 1;
        loop {
            let bytes = self.input.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let (len, ending) = (end.unwrap_or(bytes.len()), end.map(|end| bytes[end]));
            self.line.extend(&bytes[..len.min(LONGEST - self.line.len())]);
            self.input.consume(len + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.input.fill_buf()?.first() == Some(&b'\n') {
                self.input.consume(1);
            }
            if ending.is_some() || len == 0 {
                self.cut = ending.is_none();
                return Ok(!self.cut || !self.line.is_empty());
            }
        }
    }

    /// The last line.
    pub(super) fn text(&self) -> &str {
        // Only a line that was too long can end within a character.
        let whole = |error: Utf8Error| str::from_utf8(&self.line[..error.valid_up_to()]);
        str::from_utf8(&self.line).or_else(whole).unwrap_or_default()
    }

    /// Whether the end of the last line was dropped.
    pub(super) fn is_shortened(&self) -> bool {
        self.line.len() == LONGEST
    }

    /// All that follows it.
    pub(super) fn rest(self) -> R {
        self.input
    }
}
