//! Tests messages above 2 GiB and 4 GiB, whose lengths overflow signed and unsigned 32-bit integers.

use ferrybench_emulator::Peripherals;

use crate::support::{ferry, on_real_gpu};

#[test]
#[ignore = "needs 18 GiB of memory, and some minutes"]
fn messages_above_2_and_4_gib_arrive_intact() {
    let on_host = ["shm H H", "shm --host-memory pageable H H", "tcp H H", "verbs H H"];
    // The emulated GPU has too little memory for these sizes.
    let on_gpu = ["resident D D", "ipc D H", "staged D D", "gdr D D"].into_iter().filter(|_| on_real_gpu());
    for path in on_host.into_iter().chain(on_gpu) {
        let command =
            ferry(&format!("ferry_latency -m 2049M:4098M -i 1 -x 0 --timeout 300 --json r.json --transport {path}"));
        let run = command.with_peripherals(Peripherals::ALL).with_gpu().exits(0);
        assert_eq!(run.sizes(), [2049 << 20, 4098 << 20]);
        assert!(run.recorded_run()["rows"][1]["verification"]["bytes_checked"].as_u64().unwrap() > 2 << 32, "{path}");
    }
}
