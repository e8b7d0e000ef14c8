//! Tests of how ranks find each other without a real launcher: through a launcher's environment variables, or through
//! `--listen` and `--connect`.

pub(crate) mod launcher_variables;
mod listen_connect;
