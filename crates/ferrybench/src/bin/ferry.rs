//! The `ferry` program, which has every benchmark and tool as a subcommand.

fn main() -> std::process::ExitCode {
    ferrybench::main(None)
}
