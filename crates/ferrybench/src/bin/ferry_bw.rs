//! The `ferry_bw` program, which is the same as `ferry bw`.

fn main() -> std::process::ExitCode {
    ferrybench::main(Some("bw"))
}
