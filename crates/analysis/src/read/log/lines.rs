//! Splits a log into lines, using a bounded amount of memory however long a line is.

use std::io::{self, BufRead};
use std::str::Utf8Error;

/// The length in bytes at which a line is truncated. It fits a whole table that a terminal has joined into one line.
const MAX_LINE_BYTES: usize = 64 << 10;

/// The position of a line in its file.
#[derive(Clone, Copy, Default)]
pub(crate) struct LinePosition {
    /// The line number, counted from 1.
    pub(crate) line: usize,
    /// Whether the file ended before this line's terminator.
    pub(crate) is_unterminated: bool,
}

/// Reads UTF-8 text one line at a time into a reused buffer.
pub(super) struct LineSplitter<R> {
    input: R,
    line: Vec<u8>,
    pub(super) position: LinePosition,
}

impl<R: BufRead> LineSplitter<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, line: Vec::new(), position: LinePosition::default() }
    }

    /// Reads the next line, and returns false at the end of the input. A line ends at LF, at CRLF, or at a bare CR as
    /// progress bars write it.
    pub(super) fn advance(&mut self) -> io::Result<bool> {
        self.line.clear();
        self.position.line += 1;
        loop {
            let bytes = self.input.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let (len, ending) = (end.unwrap_or(bytes.len()), end.map(|end| bytes[end]));
            self.line.extend(&bytes[..len.min(MAX_LINE_BYTES - self.line.len())]);
            self.input.consume(len + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.input.fill_buf()?.first() == Some(&b'\n') {
                self.input.consume(1);
            }
            if ending.is_some() || len == 0 {
                self.position.is_unterminated = ending.is_none();
                return Ok(ending.is_some() || !self.line.is_empty());
            }
        }
    }

    /// Returns the current line without its terminator.
    pub(super) fn text(&self) -> &str {
        // The input is valid UTF-8, so only truncation can split a character.
        let valid_prefix = |error: Utf8Error| str::from_utf8(&self.line[..error.valid_up_to()]);
        str::from_utf8(&self.line).or_else(valid_prefix).unwrap_or_default()
    }

    /// Returns whether the current line reached [`MAX_LINE_BYTES`], beyond which it is truncated.
    pub(super) fn is_truncated(&self) -> bool {
        self.line.len() == MAX_LINE_BYTES
    }

    /// Returns the input that follows the current line.
    pub(super) fn into_rest(self) -> R {
        self.input
    }
}
