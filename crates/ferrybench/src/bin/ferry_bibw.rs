//! The `ferry_bibw` program, which is the same as `ferry bibw`.

fn main() -> std::process::ExitCode {
    ferrybench::main(Some("bibw"))
}
