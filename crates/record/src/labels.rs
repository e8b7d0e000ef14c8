//! Phrases that the printed table shares with notes and with other outputs.

use crate::note::{Note, NoteCode};
use crate::run::MpiRecord;

/// What notes and footnotes say about a path that the project has tested only on an emulator.
pub const UNTESTED: &str = "not tested by the project on such hardware";

/// The header line of a run with `--touch`.
pub const TOUCH_LINE: &str = "Touch: the sender writes and the receiver reads every message, inside the timer";

/// Returns the note for a path over `transport` that the project has tested only on an emulator.
pub fn untested_path_note(transport: &str) -> Note {
    NoteCode::UntestedPath.info(format!("this {transport} path is {UNTESTED}"))
}

/// Returns one line that names the MPI library, and one that lists its environment variables.
pub fn mpi_lines(mpi: &MpiRecord) -> [String; 2] {
    [format!("MPI: {}, from {}", mpi.version, mpi.library), format!("MPI variables: {}", mpi.variables_text())]
}
