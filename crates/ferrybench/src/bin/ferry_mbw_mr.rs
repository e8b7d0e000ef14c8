//! Runs `ferry mbw_mr`.

mod alias;

fn main() -> std::process::ExitCode {
    alias::exec_ferry()
}
