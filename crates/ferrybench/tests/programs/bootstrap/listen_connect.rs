//! Tests of two separately started programs that pair up through `--listen` and `--connect`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, Signal, kill_process};

use crate::commands::FIRST_ROUND_ONLY;
use crate::support::{RunningCommand, TestCommand, await_exit, ferry, run_in_background, status};

const SHORT: &str = "-m 8:16 -i 3 -x 1";

/// Starts a listener on a free loopback port with the token `secret`. Returns it with its address.
fn start_listener(line: &str) -> (RunningCommand, String) {
    let mut listener = ferry(&format!("{line} --listen 127.0.0.1:0 --token secret")).start();
    let connect_line = listener.await_stderr("--connect");
    assert!(!connect_line.contains("secret"), "{connect_line}");
    let address = listener.await_address();
    (listener, address)
}

/// Waits for a child process, other than `earlier`, whose run is under way. Such a process has a second thread.
fn await_run(side: &RunningCommand, earlier: Option<Pid>) -> Pid {
    side.await_child_matching(|&child| {
        Some(child) != earlier && status(child, "Threads").is_some_and(|threads| threads != "1")
    })
}

fn connect_command(line: &str, address: &str) -> TestCommand {
    ferry(&format!("{line} --connect {address}")).with_env([("FERRY_TOKEN", "secret")])
}

#[test]
fn a_listener_without_a_token_prints_a_command_that_works() {
    let mut listener = ferry(&format!("ferry bw -c {SHORT} --listen 127.0.0.1:0 --json r.json")).start();
    let connect_line = listener.await_stderr("FERRY_TOKEN=");
    let mut pasted = ferry("/bin/sh -c");
    pasted.command.arg(&connect_line);
    let other = pasted.exits(0);
    assert_eq!((&*other.stdout, &*other.stderr), ("", ""));
    let run = listener.finish().assert_exit_code(Some(0)).stdout_has("8 to 16 B: shm (");
    let token = connect_line.split(['=', ' ']).find(|word| word.len() == 32).unwrap();
    assert!(run.sizes() == [8, 16] && !run.file("r.json").contains(token) && !run.stdout.contains(token));
}

#[test]
fn tcp_repeats_and_a_suite_need_no_other_port() {
    for (line, runs) in [
        ("ferry_bibw --transport tcp --repeat 2 --json out", 2),
        ("ferry suite --buffers HH --transport shm,tcp -o .", 6),
    ] {
        let line = format!("{line} {SHORT}");
        let (listener, address) = start_listener(&line);
        assert_eq!(connect_command(&line, &address).exits(0).stdout, "");
        let file = if runs == 2 { "out" } else { "results.json" };
        assert_eq!(
            listener.finish().assert_exit_code(Some(0)).json_fields(file, "runs", &["/complete"]),
            vec!["true"; runs]
        );
    }
}

#[test]
fn a_stress_test_runs_only_if_both_sides_give_the_same_grid() {
    let line = format!("ferry verify {FIRST_ROUND_ONLY} -m 256 -W 2 --transport shm,tcp H H --vary inject=,flip");
    let (listener, address) = start_listener(&line);
    assert_eq!(connect_command(&line, &address).exits(1).stdout, "");
    let run = listener.finish().assert_exit_code(Some(1)).stdout_has("# on both ranks");
    assert_eq!(run.cell_fields(&["/outcome"]), ["pass", "fail", "pass", "fail"]);

    let (listener, address) = start_listener(&line);
    connect_command(&format!("{line},swap"), &address).exits(2);
    listener.finish().assert_exit_code(Some(2)).fails_with("the grid is");
}

#[test]
fn the_side_that_connects_may_start_first() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut early = connect_command(&format!("ferry_latency {SHORT} --csv r.csv"), &address).start();
    early.await_stderr("the listener writes the results");
    let late = ferry(&format!("ferry_latency {SHORT} --listen {address} --token secret")).start();
    assert_eq!(late.finish().assert_exit_code(Some(0)).sizes(), [8, 16]);
    early.finish().assert_exit_code(Some(0));
}

#[test]
fn unauthenticated_clients_get_no_data_and_do_not_end_the_run() {
    let line = format!("ferry_latency {SHORT} --transport tcp");
    let (listener, address) = start_listener(&line);
    let _silent = TcpStream::connect(&address).unwrap();
    for garbage in [&b"{\"Ended\":{\"Channel\":\"x\"}}\n"[..], &[0xff; 4096]] {
        let (mut client, mut reply) = (TcpStream::connect(&address).unwrap(), Vec::new());
        let _ = client.write_all(garbage).and_then(|()| client.read_to_end(&mut reply));
        assert!(reply.is_empty());
    }
    let wrong = connect_command(&format!("{line} --token guess"), &address).start().finish();
    wrong.assert_exit_code(Some(2)).fails_with("the listener has a different token");
    connect_command(&line, &address).exits(0);
    assert_eq!(listener.finish().assert_exit_code(Some(0)).sizes(), [8, 16]);
}

#[test]
fn sides_whose_options_differ_both_say_so() {
    for (other, difference) in [
        ("ferry_bw -m 1K -W 4", "window is 64 on rank 0 and 4 on rank 1"),
        ("ferry_bibw -m 1024", "the benchmark is bw on rank 0 and bibw on rank 1"),
        ("ferry_bw -m 1K D H", "the pair of buffers is H H on rank 0 and D H on rank 1"),
        ("ferry_bw -m 1K --gdr-limit 8K", "gdr-limit is not set on rank 0 and 8192 on rank 1"),
        ("ferry_bw -m 1K --repeat 2", "repeat is 1 on rank 0 and 2 on rank 1"),
    ] {
        let (listener, address) = start_listener("ferry_bw -m 1K");
        let message = format!("error: the ranks' options differ: {difference}\n");
        connect_command(other, &address).exits(2).fails_with(&message);
        listener.finish().assert_exit_code(Some(2)).fails_with(&message);
    }
}

#[test]
fn waiting_for_the_other_side_times_out() {
    let (listener, address) = start_listener("ferry_bw --timeout 0.2");
    listener.finish().assert_exit_code(Some(4)).fails_with("rank 1 of 2 did not connect");
    connect_command("ferry_bw --timeout 0.2", &address).exits(4).fails_with("did not reach rank 0 within 0.2 s");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    ferry(&format!("ferry_bw --listen {}", taken.local_addr().unwrap()))
        .exits(3)
        .fails_with("cannot listen on 127.0.0.1:");
}

#[test]
fn when_either_side_dies_the_other_reports_it_and_exits_4() {
    let line = "ferry_latency -x 0 -i 1000000000 --transport tcp";
    for victim in 0..2 {
        let (mut listener, address) = start_listener(line);
        let other = connect_command(line, &address).start();
        listener.await_line("# Size");
        let mut sides = [listener, other];
        sides.swap(0, victim);
        let [killed, survivor] = sides;
        kill_process(killed.pid(), Signal::KILL).unwrap();
        survivor.finish().assert_exit_code(Some(4)).stderr_has(&format!("error: rank {victim} died"));
        killed.finish().assert_exit_code(None);
    }
}

#[test]
fn a_suite_continues_after_a_stopped_run_but_fails_once_the_other_side_dies() {
    let _background = run_in_background();
    let line = "ferry suite --buffers HH --transport shm -m 8:8 -i 1000000000 --timeout 3";
    let (mut listener, address) = start_listener(&format!("{line} -o out"));
    let other = connect_command(line, &address).start();
    let stopped = await_run(&other, None);
    kill_process(stopped, Signal::STOP).unwrap();
    listener.await_stderr("latency H H shm");
    await_exit(stopped);
    let orphan = await_run(&other, Some(stopped));
    kill_process(other.pid(), Signal::KILL).unwrap();
    await_exit(orphan);
    listener
        .finish()
        .assert_exit_code(Some(4))
        .stderr_has("no progress from rank 1")
        .stderr_has("rank 1 died")
        .stdout_has("0 passed, 3 failed");
    other.finish().assert_exit_code(None);
}

#[test]
fn the_connecting_side_reports_that_the_listener_has_failed() {
    let (listener, address) = start_listener("ferry_bw --repeat 2 --json no/such/folder");
    connect_command("ferry_bw --repeat 2", &address).exits(2).stderr_has("rank 0 failed");
    listener.finish().assert_exit_code(Some(2)).fails_with("cannot write");
}

#[test]
fn wrong_data_fails_both_sides() {
    let line = format!("ferry_bw -c {SHORT} --inject flip:1:0");
    let (listener, address) = start_listener(&line);
    connect_command(&line, &address).exits(1).stderr_has("rank 1 holds wrong data");
    listener.finish().assert_exit_code(Some(1)).stderr_has("rank 1 holds wrong data");
}
