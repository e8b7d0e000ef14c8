//! The `ferry_latency` program, which is the same as `ferry latency`.

fn main() -> std::process::ExitCode {
    ferrybench::main(Some("latency"))
}
