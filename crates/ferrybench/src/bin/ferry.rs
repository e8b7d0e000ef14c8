//! The main program of ferrybench. If it is called as `ferry_bw`, `osu_bw` or the like, it runs that benchmark.

fn main() -> std::process::ExitCode {
    ferrybench::main()
}
