//! Tests of concurrent runs on one node, which must avoid each other's cores or warn about sharing a core or a GPU.
//! These tests assume that no other ferrybench run is active on the machine.

use ferrybench_emulator::Emulator;
use ferrybench_system::Cpu;
use rustix::process::Signal;

use super::{of_both_ranks, usable_cpus};
use crate::support::{Ferry, Finished, Running, await_end, ferry, take_turn};

const BRIEF: &str = "ferry_latency -m 8:8 -i 10 -x 0 --json r.json";
const SHARED: &str = "shares the core of CPU";

/// Runs a command to a successful end while the test holds the run lock.
fn beside(command: Ferry) -> Finished {
    command.start_beside().finish().exited(Some(0))
}

fn cpus_of(run: &Finished) -> [usize; 2] {
    serde_json::from_value(of_both_ranks(&run.record(), "cpu", "id")).unwrap()
}

/// Starts a run that claims its CPUs and GPUs, and then stops it with SIGSTOP so that it does not slow the test.
fn holding(options: &str) -> Running {
    let mut running =
        ferry(&format!("ferry_latency -i 1000000000 {options}")).emulating(Emulator::with_gpus(2)).start_beside();
    running.await_line("# Size");
    [1, 0].into_iter().for_each(|rank| running.signal(rank, Signal::STOP));
    running
}

fn kill(running: Running) {
    let ranks = running.ranks();
    [1, 0].into_iter().for_each(|rank| running.signal(rank, Signal::KILL));
    ranks.into_iter().for_each(await_end);
    running.finish().exited(None);
}

#[test]
fn a_second_run_takes_free_cores_and_a_killed_run_leaves_no_claim() {
    let _turn = take_turn();
    let alone = cpus_of(&beside(ferry(BRIEF)));
    let core = |cpu: usize| Cpu::describe(cpu).core;
    let free = usable_cpus().into_iter().filter(|&cpu| core(cpu) != core(alone[0])).count();

    let first = holding(&format!("--cpus {0},{0}", alone[0]));
    let second = beside(ferry(BRIEF));
    let moved = cpus_of(&second).into_iter().filter(|&cpu| core(cpu) != core(alone[0])).count();
    assert_eq!((moved, second.stderr.contains(SHARED)), (free.min(2), free < 2), "{}", second.stderr);
    kill(first);

    let repeats = beside(ferry(&format!("{BRIEF} --repeat 3")));
    assert!(!repeats.stderr.contains("another ferrybench run"), "{}", repeats.stderr);
    let cpus = repeats.listed("r.json", "runs", &["/ranks/0/cpu/id", "/ranks/1/cpu/id"]);
    assert_eq!(cpus, vec![format!("{} {}", alone[0], alone[1]); 3]);
}

#[test]
fn explicit_cpus_are_kept_and_measuring_commands_warn_that_they_are_shared() {
    let (_turn, usable) = (take_turn(), usable_cpus());
    let cpus = [usable[0], usable[usable.len() - 1]];
    let option = format!("--cpus {},{}", cpus[0], cpus[1]);
    let first = holding(&option);
    let second = beside(ferry(&format!("{BRIEF} {option}"))).says(SHARED).prints("# Warning: another ferrybench run");
    assert_eq!(cpus_of(&second), cpus);
    beside(ferry(&format!("ferry matrix H H --ranks 2 -m 8:8 {option}"))).says(SHARED);
    beside(ferry(&format!("ferry limits --buffers HH -m 8:8 {option}"))).prints(SHARED);
    beside(ferry(&format!("ferry tune --repeat 1 -i 2 {option}")).emulating(Emulator::with_gpus(0))).says(SHARED);
    kill(first);
}

#[test]
fn a_run_warns_of_an_overlapping_run_that_has_already_ended() {
    let (_turn, usable) = (take_turn(), usable_cpus());
    let option = format!("--cpus {},{}", usable[0], usable[usable.len() - 1]);
    let mut first = ferry(&format!("ferry_latency -m 1K -i 50000 --json r.json {option}")).start_beside();
    first.await_line("# Size");
    first.signal(0, Signal::STOP);
    beside(ferry(&format!("{BRIEF} {option}")));
    first.signal(0, Signal::CONT);
    let first = first.finish().exited(Some(0)).says(SHARED);
    assert!(!first.stdout.contains(SHARED) && first.record()["warnings"].to_string().contains(SHARED));
}

#[test]
fn a_gpu_that_another_run_uses_gets_a_warning() {
    let _turn = take_turn();
    let first = holding("--gpus 0,0 D D");
    let is_warned = |gpus: &str| {
        let run = beside(ferry(&format!("{BRIEF} --gpus {gpus} D D")).emulating(Emulator::with_gpus(2)));
        run.stderr.contains("shares the GPU at ")
    };
    assert_eq!(["0,1", "1,1"].map(is_warned), [true, false]);
    kill(first);
}
