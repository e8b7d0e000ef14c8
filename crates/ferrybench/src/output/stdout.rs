//! Writes to standard output, and turns a write error into a [`Failure`] where `println!` would panic.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use crate::shutdown::Failure;

/// Prints each item on its own line. Errors are handled as in [`print()`].
pub(crate) fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> Result<(), Failure> {
    print(|out| lines.into_iter().try_for_each(|line| writeln!(out, "{line}")))
}

/// Prints what `contents` writes. A closed pipe, as in `ferry ... | head`, is not a failure.
pub(crate) fn print(contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    match contents(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::runtime(format!("cannot write standard output: {error}")))
        }
        _ => Ok(()),
    }
}
