//! Runs `ferry bibw`.

mod alias;

fn main() -> std::process::ExitCode {
    alias::exec_ferry()
}
