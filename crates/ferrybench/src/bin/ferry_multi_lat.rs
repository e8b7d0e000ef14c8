//! The `ferry_multi_lat` program, which is the same as `ferry multi_lat`.

fn main() -> std::process::ExitCode {
    ferrybench::main(Some("multi_lat"))
}
