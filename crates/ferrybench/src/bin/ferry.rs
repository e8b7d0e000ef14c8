//! The one program of ferrybench. It acts by the name that it is called by.

fn main() -> std::process::ExitCode {
    ferrybench::main()
}
