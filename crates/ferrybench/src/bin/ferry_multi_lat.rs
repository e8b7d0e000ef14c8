//! Runs `ferry multi_lat`.

mod alias;

fn main() -> std::process::ExitCode {
    alias::exec_ferry()
}
