//! Every ferrybench command, as a subcommand.

fn main() -> std::process::ExitCode {
    ferrybench::main(None)
}
