//! Messages whose length does not fit in 31 or in 32 bits.

use ferrybench_emulator::Peripherals;

use crate::support::ferry;

#[test]
#[ignore = "needs 18 GiB of memory, and some minutes"]
fn messages_above_2_and_4_gib_arrive_whole() {
    for path in [
        "shm H H",
        "shm --host-memory pageable H H",
        "tcp H H",
        "verbs H H",
        "resident D D",
        "ipc D H",
        "staged D D",
        "gdr D D",
    ] {
        let command =
            ferry(&format!("ferry_latency -m 2049M:4098M -i 1 -x 0 --timeout 300 --json r.json --transport {path}"));
        let run = command.with(Peripherals::ALL).with_gpu().exits(0);
        assert_eq!(run.sizes(), [2049 << 20, 4098 << 20]);
        assert!(run.record()["rows"][1]["verification"]["bytes_checked"].as_u64().unwrap() > 2 << 32, "{path}");
    }
}
