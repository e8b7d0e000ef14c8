//! The files about a machine: a profile, and the doctor's facts with its rules and its report.
#![no_main]

// The stored facts are those of a guest, which has no PCIe tree.
#[allow(dead_code)]
#[path = "../../crates/doctor/tests/doctor/machines.rs"]
mod machines;

use fastrand::Rng;
use ferrybench_doctor::Diagnosis;
use ferrybench_doctor::facts::Facts;
use ferrybench_fuzz::{Audience, frugally, mutate, replace, written};
use ferrybench_results::profile::Profile;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

const WORDS: &str = "works|untried|unavailable|broke|wrong-data|loaded|installed|absent|unloaded|plain|cuda-allocated|\
    dma-buf|peer-memory|shm|tcp|verbs|staged|ipc|gdr|gdrcopy|mpi|H H|D D|switch|DMA|aarch64|hpet|performance|LinkUp|pid|\
    user|error|pci0000:20|0000:23:00.0|GPU-0|GPU 0|ferrybench|ferrybench-profile|ferrybench-doctor|chunk";
const MOST_BYTES: usize = 1 << 30;

fuzz_target!(|input: &[u8]| frugally(|| use_it(input)));

fn use_it(input: &[u8]) {
    let audience = Audience::of(input);
    match Profile::read(input, MOST_BYTES) {
        Ok(profile) => {
            audience.show(&profile.describe("file"));
            assert!(profile.settings.named().iter().all(|(_, bytes)| *bytes <= Some(MOST_BYTES)));
            assert_eq!(Profile::read(written(|out| profile.write(out)).as_bytes(), MOST_BYTES), Ok(profile));
        }
        Err(why) => audience.show(&why),
    }
    match Facts::read(input) {
        Ok(facts) => {
            let diagnosis = Diagnosis::of(&facts);
            let report = written(|out| diagnosis.write(out));
            audience.show(&report);
            assert!(diagnosis.faults().is_none() || report.contains("\n FAULT:"));
            assert_eq!(Facts::read(machines::saved(&facts).as_bytes()).as_ref(), Ok(&facts));
        }
        Err(why) => audience.show(&why),
    }
}

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let fresh = (random.u8(..) == 0).then(|| server(&mut random));
    fresh.and_then(|fresh| replace(data, most, &fresh)).unwrap_or_else(|| mutate(data, size, most, &mut random, WORDS))
});

fn server(random: &mut Rng) -> Vec<u8> {
    let mut facts = machines::server();
    facts.ranks[0].devices.gpus.truncate(random.usize(1..6));
    facts.ranks[0].devices.adapters.truncate(random.usize(..3));
    if random.bool() {
        machines::launch(&mut facts);
    }
    machines::saved(&facts).into()
}
