//! The fuzz target for the files that describe a machine: a tuning profile, and the doctor's facts with its rules and
//! report.
#![no_main]

// The seed file comes from a virtual machine without a PCIe tree, so the tests' synthetic server is a second seed.
#[allow(dead_code)]
#[path = "../../crates/doctor/tests/doctor/machines.rs"]
mod machines;

use fastrand::Rng;
use ferrybench_doctor::Diagnosis;
use ferrybench_doctor::facts::Facts;
use ferrybench_fuzz::{OutputChecker, capture_output, mutate, replace, with_heap_limit};
use ferrybench_record::profile::Profile;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

const DICTIONARY: &str = "works|untried|unavailable|broke|wrong-data|loaded|installed|absent|unloaded|plain|\
    cuda-allocated|dma-buf|peer-memory|shm|tcp|verbs|staged|ipc|gdr|gdrcopy|mpi|H H|D D|switch|DMA|aarch64|hpet|\
    performance|LinkUp|pid|user|error|pci0000:20|0000:23:00.0|GPU-0|GPU 0|ferrybench|ferrybench-profile|\
    ferrybench-doctor|chunk";
const MAX_BYTES: usize = 1 << 30;

fuzz_target!(|input: &[u8]| with_heap_limit(|| run_input(input)));

fn run_input(input: &[u8]) {
    let checker = OutputChecker::for_input(input);
    match Profile::read(input, MAX_BYTES) {
        Ok(profile) => {
            checker.check(&profile.describe("file"));
            assert!(profile.settings.by_key().iter().all(|(_, bytes)| *bytes <= Some(MAX_BYTES)));
            assert_eq!(Profile::read(capture_output(|out| profile.write(out)).as_bytes(), MAX_BYTES), Ok(profile));
        }
        Err(why) => checker.check(&why),
    }
    match Facts::read(input) {
        Ok(facts) => {
            let diagnosis = Diagnosis::of(&facts);
            let report = capture_output(|out| diagnosis.write(out));
            checker.check(&report);
            assert!(diagnosis.faults().is_none() || report.contains("\n FAULT:"));
            assert_eq!(Facts::read(machines::to_json(&facts).as_bytes()).as_ref(), Ok(&facts));
        }
        Err(why) => checker.check(&why),
    }
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let fresh = (random.u8(..) == 0).then(|| server(&mut random));
    fresh
        .and_then(|fresh| replace(data, max_size, &fresh))
        .unwrap_or_else(|| mutate(data, size, max_size, &mut random, DICTIONARY))
});

fn server(random: &mut Rng) -> Vec<u8> {
    let mut facts = machines::healthy_server();
    facts.ranks[0].devices.gpus.truncate(random.usize(1..6));
    facts.ranks[0].devices.adapters.truncate(random.usize(..3));
    if random.bool() {
        machines::make_two_ranks(&mut facts);
    }
    machines::to_json(&facts).into()
}
