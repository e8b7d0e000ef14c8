//! Standard output.

use std::io::{self, BufWriter, ErrorKind, Write};

use crate::failure::{Exit, Failure};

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
