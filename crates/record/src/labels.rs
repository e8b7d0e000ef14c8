//! Phrases that the printed table shares with notes and with other outputs.

use crate::run::MpiRecord;

/// The label of a path that the project has tested only on an emulator.
pub const UNTESTED_PATH_LABEL: &str = "never run on real hardware";

/// The header line of a run with `--touch`.
pub const TOUCH_LINE: &str = "Touch: the sender writes and the receiver reads every message, inside the timer";

/// Returns one line that names the MPI library, and one that lists its environment variables.
pub fn mpi_lines(mpi: &MpiRecord) -> [String; 2] {
    [format!("MPI: {}, from {}", mpi.version, mpi.library), format!("MPI variables: {}", mpi.variables_text())]
}
