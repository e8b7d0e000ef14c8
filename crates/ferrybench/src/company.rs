//! This process among the ranks: joining them, making sure that all mean the same run, and who tells of a failure.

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

/// How long a rank that is stuck has to save its results.
const SAVING: Duration = Duration::from_secs(2);

/// Every method gives a failure as an exit code, once it has been told.
pub(crate) struct Company<'a> {
    pub(crate) shells: &'a Shells,
    pub(crate) timeout: Duration,
    /// What has to be the same on every rank, by name.
    pub(crate) terms: Vec<(String, Option<String>)>,
    pub(crate) size: Headcount,
    /// If a run goes over MPI.
    pub(crate) mpi: Option<Wish>,
}

impl<'a> Company<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        if job.shells.connects() && job.json.as_ref().or(job.csv.as_ref()).is_some() && !fresh::is_this_run() {
            warn("--json and --csv have no effect with --connect: the listener writes the results");
        }
        let Plan { site, settings, timeout, .. } = job.plan();
        let mpi =
            settings.is_mpi().then(|| Wish { library: job.network.mpi_library.clone(), site: Some(site.clone()) });
        Self { shells: &job.shells, timeout: *timeout, terms: job.terms(), size: job.size, mpi }
    }

    /// The ranks that something else started together with this one, if there are any.
    fn meet(&self, mpi: Option<&'static dyn Mpi>) -> Result<Option<Group>, u8> {
        let (shell, token) = (self.shells.shell(), self.shells.token());
        // The process that started this one was alone, whatever launcher's variables it has passed on.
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

    /// Does the part of a rank that moves data, among ranks that it starts itself if nothing else has. Returns the exit code.
    pub(crate) fn take_part(&self, part: impl FnOnce(&Group) -> Result<(), Failure>) -> u8 {
        self.take_part_among(|| Ok(Plan::RANKS), part)
    }

    /// The same, where `usual` says how many to start if no number was asked for.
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
                // The call that is stuck may be one that the rites wait for.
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

    /// Does this rank's part, and returns the exit code. Rank 0 speaks for all, as long as it is heard. A
    /// shell that connects has a reader of its own.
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

    /// Lets `lead` start runs in fresh processes, on this node or as rank 0 of those that were started with it.
    /// The other ranks do their part of a case `in_place` if that says so. Runs over an MPI that cannot start are refused.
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

    /// Does a part among the ranks that were started with this one, if any were. It goes on without an MPI that cannot start.
    pub(crate) fn alone_or_together(&self, part: impl FnOnce(Option<&Group>) -> Result<(), Failure>) -> u8 {
        match self.meet(self.mpi.as_ref().and_then(|mpi| mpi.start(self.timeout).ok())) {
            Ok(None) => conclude(&part(None)),
            Ok(Some(group)) => self.work(group, |group| part(Some(group))),
            Err(code) => code,
        }
    }

    fn agree(&self, group: &Group) -> Result<(), Failure> {
        mpi::running().map_or(Ok(()), |_| mpi::watch_over(group))?;
        self.size.admit(group.size())?;
        let terms = self.terms.iter().map(|(name, value)| (name, value.as_deref().unwrap_or("not set")));
        Ok(group.require_same("options", &terms.collect::<Vec<_>>())?)
    }
}
