//! The `ferry_mbw_mr` program, which is the same as `ferry mbw_mr`.

fn main() -> std::process::ExitCode {
    ferrybench::main(Some("mbw_mr"))
}
