//! `ferry latency` as a program of its own.

fn main() -> std::process::ExitCode {
    ferrybench::main(Some("latency"))
}
