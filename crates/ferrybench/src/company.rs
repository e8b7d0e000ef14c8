//! Runs this process as one rank of a job: connects it to the other ranks, checks that all ranks have the same options,
//! and decides which rank prints a failure.

use std::io;
use std::process::{self, Command};
use std::time::Duration;

use ferrybench_harness::Plan;
use ferrybench_ranks::{Group, Meeting, Mpi, has_inherited_seat, refusal_without_mpi};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failure::{Exit, Failure, conclude, warn};
use crate::headcount::Headcount;
use crate::job::Job;
use crate::mpi::{self, Wish};
use crate::shells::{self, Shells};
use crate::starter::Starter;
use crate::{fresh, interruption, osu_name, rites};

/// How long a hung rank may spend saving its results before it exits anyway.
const SAVING: Duration = Duration::from_secs(2);

/// The settings that a command needs to connect its ranks. The methods that return `u8` print any failure themselves
/// and return the exit code.
pub(crate) struct Company<'a> {
    pub(crate) shells: &'a Shells,
    /// The value of `--timeout`.
    pub(crate) timeout: Duration,
    /// The options that must be equal on all ranks, as names and values. `None` means that the option is not set.
    pub(crate) terms: Vec<(String, Option<String>)>,
    pub(crate) size: Headcount,
    /// How to initialize MPI. It is `None` unless the command uses the MPI transport.
    pub(crate) mpi: Option<Wish>,
}

impl<'a> Company<'a> {
    /// Returns the context for a benchmark. Warns if `--json` or `--csv` is given together with `--connect`.
    pub(crate) fn of(job: &'a Job) -> Self {
        if job.shells.connects() && job.json.as_ref().or(job.csv.as_ref()).is_some() && !fresh::is_this_run() {
            warn("--json and --csv have no effect with --connect: the listener writes the results");
        }
        let Plan { site, settings, timeout, .. } = job.plan();
        let mpi =
            settings.is_mpi().then(|| Wish { library: job.network.mpi_library.clone(), site: Some(site.clone()) });
        Self { shells: &job.shells, timeout: *timeout, terms: job.terms(), size: job.size, mpi }
    }

    /// Connects to the other ranks that a launcher, the user or a parent process has started. Returns `None` if there
    /// are none. On failure, prints the error and returns the exit code. Collective.
    fn meet(&self, mpi: Option<&'static dyn Mpi>) -> Result<Option<Group>, u8> {
        let (shell, token) = (self.shells.shell(), self.shells.token());
        // A child run without an inherited rank has a supervisor that ran alone, so any launcher variables in its
        // environment do not apply.
        if fresh::is_this_run() && !has_inherited_seat() {
            return Ok(None);
        }
        let mpi = match refusal_without_mpi().filter(|_| shell.is_none() && !has_inherited_seat()) {
            Some(refusal) => match mpi::start_to_meet(self.timeout, &refusal).map_err(|failure| failure.report())? {
                None => return Ok(None),
                started => started,
            },
            None => mpi,
        };
        let on_failure = &|error: &ferrybench_ranks::Error| Failure::from(error.clone()).report();
        let meeting = Meeting { shell, token, timeout: self.timeout, on_listening: &shells::invite, on_failure };
        mpi.map_or_else(|| meeting.hold(), |mpi| meeting.hold_through(mpi))
    }

    /// Runs `body` on this rank, and returns the exit code. If no other ranks were started, this process starts them on
    /// this node (two by default). Collective.
    pub(crate) fn take_part(&self, part: impl FnOnce(&Group) -> Result<(), Failure>) -> u8 {
        self.take_part_among(|| Ok(Plan::RANKS), part)
    }

    /// Works like [`Self::run_rank`], but `default_size` gives the number of ranks to start if the user named none.
    /// Collective.
    pub(crate) fn take_part_among(
        &self,
        usual: impl FnOnce() -> Result<usize, Failure>,
        part: impl FnOnce(&Group) -> Result<(), Failure>,
    ) -> u8 {
        let start = || {
            let size = self.size.asked().map_or_else(usual, Ok);
            size.and_then(|size| Ok(Group::start(size, self.timeout)?)).map_err(|failure| failure.report())
        };
        let guarded = |group: &Group| {
            let (rank, size) = (group.rank(), group.size());
            group.when_stuck(move || {
                let gone = if rank == 0 && size > 2 {
                    "every other rank".into()
                } else {
                    format!("rank {}", usize::from(rank == 0))
                };
                let message = format!("{gone} has ended, and rank {rank} is stuck in a call to the GPU or the system");
                let failure = Failure::new(Exit::Broke, message);
                let code = failure.report().into();
                // A shutdown hook may wait for the call that hangs, so the hooks get a deadline.
                rites::allow(SAVING, move || process::exit(code));
                rites::perform(&failure);
                process::exit(code);
            });
            part(group)
        };
        let mpi = self.mpi.as_ref().map(|mpi| mpi.start(self.timeout)).transpose();
        let mpi = mpi.map_err(|failure| Failure::new(failure.exit, failure.text() + &osu_name::advice()).report());
        let group = mpi.and_then(|mpi| self.meet(mpi)).transpose().unwrap_or_else(start);
        group.map_or_else(|code| code, |group| self.work(group, guarded))
    }

    /// Checks the options, runs `body`, finalizes the group and returns the exit code. Collective.
    ///
    /// Rank 0 prints failures for all ranks, and another rank prints its own only if rank 0 does not respond. A rank
    /// started with `--connect` always prints, because it has its own terminal.
    fn work(&self, group: Group, part: impl FnOnce(&Group) -> Result<(), Failure>) -> u8 {
        let outcome = self.agree(&group).and_then(|()| part(&group));
        interruption::take_over();
        if group.rank() == 0 || self.shells.connects() {
            let code = group.leave(conclude(&outcome), || ());
            if code != 0 && outcome.is_ok() {
                warn("rank 0 has failed, and its own output says why");
            }
            return code;
        }
        group.leave(outcome.as_ref().map_or_else(|failure| failure.exit as u8, |()| 0), || _ = conclude(&outcome))
    }

    /// Runs a command that starts each of its runs in new processes, and returns the exit code. Collective.
    ///
    /// Rank 0, or the only process, calls `root` with a [`Supervisor`]. For each case that `root` starts, every other
    /// rank first calls `in_process`, and spawns `command` if that returns false. If MPI cannot be initialized, only
    /// the cases that need it are rejected.
    pub(crate) fn start_runs<Case: Serialize + DeserializeOwned>(
        &self,
        command: &dyn Fn(&Case) -> io::Result<Command>,
        in_place: impl Fn(&Case, &Group) -> bool,
        quiet: bool,
        lead: impl FnOnce(Starter<Case>) -> Result<(), Failure>,
    ) -> u8 {
        let command = &|case: &Case| command(case).map(osu_name::pass_on);
        self.alone_or_together(|group| {
            let starter = Starter { group, command, quiet, timeout: self.timeout };
            match group.filter(|group| group.rank() > 0) {
                Some(group) => starter.follow(group, in_place),
                None => {
                    interruption::take_over();
                    lead(starter)
                }
            }
        })
    }

    /// Runs `body` with the group of ranks, or with `None` if this process is alone, and returns the exit code. It
    /// starts no ranks, and continues without MPI if that cannot be initialized. Collective.
    pub(crate) fn alone_or_together(&self, part: impl FnOnce(Option<&Group>) -> Result<(), Failure>) -> u8 {
        match self.meet(self.mpi.as_ref().and_then(|mpi| mpi.start(self.timeout).ok())) {
            Ok(None) => conclude(&part(None)),
            Ok(Some(group)) => self.work(group, |group| part(Some(group))),
            Err(code) => code,
        }
    }

    /// Checks the number of ranks, and that all ranks have the same options. Also connects the MPI watchdog to the
    /// group. Collective.
    fn agree(&self, group: &Group) -> Result<(), Failure> {
        mpi::running().map_or(Ok(()), |_| mpi::watch_over(group))?;
        self.size.admit(group.size())?;
        let terms = self.terms.iter().map(|(name, value)| (name, value.as_deref().unwrap_or("not set")));
        Ok(group.require_same("options", &terms.collect::<Vec<_>>())?)
    }
}
