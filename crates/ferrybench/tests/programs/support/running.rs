//! Reads the output of a command that is running, and finds and signals its ranks.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::{Duration, Instant};
use std::{str, thread};

use ferrybench_system::{kill_process_tree, process_tree};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ioctl_fionbio, retry_on_intr};
use rustix::process::{Pid, Signal, kill_process};

use super::concurrency::{Permit, permit};
use super::processes::{WAIT_TIMEOUT, await_condition, await_value, status};
use super::{FinishedCommand, TestCommand};

/// A command that has started, with the output that has been read from it so far.
pub(crate) struct RunningCommand {
    child: KillOnDrop,
    test_command: TestCommand,
    stdout: Output,
    stderr: Output,
    /// The number of lines of standard output that earlier waits have looked at.
    lines_seen: usize,
    _permit: Permit,
}

/// A child process that is killed with its descendants on drop, so that a failed test leaves no rank spinning.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            kill_process_tree(Pid::from_child(&self.0));
        }
    }
}

/// One output stream of a command. `pipe` is non-blocking, and is `None` once the stream has ended.
struct Output {
    pipe: Option<File>,
    bytes: Vec<u8>,
}

impl Output {
    fn new(pipe: Option<impl Into<OwnedFd>>) -> Self {
        let pipe = pipe.map(|pipe| File::from(pipe.into())).inspect(|pipe| ioctl_fionbio(pipe, true).unwrap());
        Self { pipe, bytes: Vec::new() }
    }

    fn read_available(&mut self) {
        // This read succeeds only at the end of the stream. Before that, it keeps the bytes and fails with EAGAIN.
        self.pipe.take_if(|pipe| pipe.read_to_end(&mut self.bytes).is_ok());
    }

    /// Returns the text so far. While the stream is open, it leaves out a line that is not complete yet.
    fn text(&self) -> &str {
        let last_line_start = self.bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        str::from_utf8(if self.pipe.is_some() { &self.bytes[..last_line_start] } else { &self.bytes }).unwrap()
    }
}

impl RunningCommand {
    pub(super) fn spawn(mut test_command: TestCommand) -> Self {
        let permit = permit();
        let mut spawn = || test_command.command.spawn().unwrap();
        let mut child = if test_command.is_on_one_cpu { permit.on_own_cpu(spawn) } else { spawn() };
        let (stdout, stderr) = (Output::new(child.stdout.take()), Output::new(child.stderr.take()));
        Self { child: KillOnDrop(child), test_command, stdout, stderr, lines_seen: 0, _permit: permit }
    }

    /// Reads both output streams until `find` returns a value. Panics if they end or the wait times out before that.
    #[track_caller]
    fn read_until<T>(&mut self, what: &str, find: impl Fn(&Self) -> Option<T>) -> T {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            if let Some(found) = find(self) {
                return found;
            }
            let pipes = self.stdout.pipe.iter().chain(&self.stderr.pipe);
            let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
            let time_left = deadline.saturating_duration_since(Instant::now());
            assert!(
                !pipes.is_empty() && !time_left.is_zero(),
                "{}: expected {what} in\n{}{}",
                self.test_command.line,
                self.stdout.text(),
                self.stderr.text()
            );
            retry_on_intr(|| poll(&mut pipes, Some(&Timespec::try_from(time_left).unwrap()))).unwrap();
            self.stdout.read_available();
            self.stderr.read_available();
        }
    }

    /// Reads until a line of standard error contains `text`, and returns the first such line.
    #[track_caller]
    pub(crate) fn await_stderr(&mut self, text: &str) -> String {
        self.read_until(&format!("`{text}`"), |running| {
            running.stderr.text().lines().find(|line| line.contains(text)).map(String::from)
        })
    }

    /// Waits until a `--listen` command prints the address to connect to, and returns that address.
    pub(crate) fn await_address(&mut self) -> String {
        let connect_line = self.await_stderr("--connect");
        connect_line.split_whitespace().skip_while(|word| *word != "--connect").nth(1).unwrap().into()
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child.0)
    }

    /// Reads until a line of standard output starts with `start`. Each call continues after the line that the last one
    /// found.
    #[track_caller]
    pub(crate) fn await_line(&mut self, start: &str) {
        self.lines_seen += 1 + self.read_until(&format!("`{start}`"), |running| {
            running.stdout.text().lines().skip(running.lines_seen).position(|line| line.starts_with(start))
        });
    }

    /// Waits until the named file in the working directory exists and is not empty.
    #[track_caller]
    pub(crate) fn await_file(&self, name: &str) {
        let path = self.test_command.dir.path().join(name);
        await_condition(name, || fs::metadata(&path).is_ok_and(|file| file.len() > 0));
    }

    /// Waits until the named file in the working directory exists, even if it is empty.
    #[track_caller]
    pub(crate) fn await_path(&self, name: &str) {
        await_condition(name, || self.test_command.dir.path().join(name).exists());
    }

    pub(crate) fn close_stdout(&mut self) {
        self.stdout.pipe = None;
    }

    /// Returns the process IDs of rank 0 and rank 1, for a run in which rank 0 has started rank 1.
    pub(crate) fn ranks(&self) -> [Pid; 2] {
        let children = self.children();
        assert_eq!(children.len(), 1, "rank 1 is one process of its own");
        [self.pid(), children[0]]
    }

    /// Waits until the command has a child process, and returns its ID.
    pub(crate) fn await_child(&self) -> Pid {
        self.await_child_matching(|_| true)
    }

    pub(crate) fn await_child_matching(&self, predicate: impl Fn(&Pid) -> bool) -> Pid {
        await_value("a child process", || self.children().into_iter().rfind(&predicate))
    }

    /// Waits for a child process that stays alive for half a second, and so is past its startup. Returns its ID.
    pub(crate) fn await_long_lived_child(&self) -> Pid {
        self.await_child_matching(|child| {
            thread::sleep(Duration::from_millis(500));
            self.children().contains(child)
        })
    }

    fn children(&self) -> Vec<Pid> {
        let parent = self.child.0.id().to_string();
        process_tree(self.pid()).into_iter().filter(|&pid| status(pid, "PPid").as_ref() == Some(&parent)).collect()
    }

    /// Waits for a two-rank run in child processes, and sends SIGSTOP to its first `count` ranks. Returns the process
    /// IDs of both ranks.
    pub(crate) fn stop_child_ranks(&self, count: usize) -> Vec<Pid> {
        // A rank binds itself to one CPU only after it has connected to its peer.
        let is_bound = |&pid: &Pid| status(pid, "Cpus_allowed_list").is_some_and(|cpus| cpus.parse::<usize>().is_ok());
        await_value("two ranks to stop", || {
            let ranks = process_tree(self.await_child());
            if ranks.len() != 2 || !ranks.iter().all(is_bound) {
                return None;
            }
            for &rank in &ranks[..count] {
                // The run may have just ended. The next attempt then stops the next run.
                let _ = kill_process(rank, Signal::STOP);
            }
            let state = || status(ranks[0], "State").unwrap_or("Z".into());
            await_condition("a rank to stop", || state().starts_with(['T', 'Z']));
            state().starts_with('T').then_some(ranks)
        })
    }

    /// Returns the process ID of a rank, after that process has called `exec`. Stopping it any earlier would block its
    /// parent in the kernel, where no timeout applies.
    pub(crate) fn await_rank(&self, rank: usize) -> Pid {
        let identity = format!(r#"FERRY_INTERNAL_RANK={{"rank":{rank},"#);
        let has_identity = |pid: &Pid| {
            fs::read_to_string(format!("/proc/{}/environ", pid.as_raw_nonzero()))
                .is_ok_and(|all| all.contains(&identity))
        };
        if rank == 0 { self.pid() } else { self.await_child_matching(has_identity) }
    }

    pub(crate) fn signal(&self, rank: usize, signal: Signal) {
        kill_process(self.await_rank(rank), signal).unwrap();
    }

    /// Reads the remaining output and waits for the command. This also waits for every rank, because each one holds
    /// standard error open.
    #[track_caller]
    pub(crate) fn finish(mut self) -> FinishedCommand {
        self.read_until("the end of the output", |running| {
            (running.stdout.pipe.is_none() && running.stderr.pipe.is_none()).then_some(())
        });
        let status = await_value("the command to exit", || self.child.0.try_wait().unwrap());
        FinishedCommand {
            stdout: self.stdout.text().into(),
            stderr: self.stderr.text().into(),
            code: status.code(),
            signal: status.signal(),
            dir: self.test_command.dir,
            line: self.test_command.line,
        }
    }
}
