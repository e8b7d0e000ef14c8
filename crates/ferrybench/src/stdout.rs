//! Standard output.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use crate::failure::{Exit, Failure};

/// The same as [`print`], with a line end after each item.
pub(crate) fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> Result<(), Failure> {
    print(|out| lines.into_iter().try_for_each(|line| writeln!(out, "{line}")))
}

/// A reader that has left, as `head` does, is no failure.
pub(crate) fn print(contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    match contents(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::new(Exit::Broke, format!("cannot write standard output: {error}")))
        }
        _ => Ok(()),
    }
}
