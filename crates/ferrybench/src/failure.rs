//! The exit codes, and what goes to standard error.

use std::io::{self, Write};

/// Why a program does not exit 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// It ran, and found something.
    Found = 1,
    Usage = 2,
    /// What was asked for cannot run on this machine.
    Unavailable = 3,
    /// The run broke.
    Broke = 4,
}

pub(crate) struct Failure {
    pub(crate) exit: Exit,
    pub(crate) messages: Vec<String>,
}

impl Failure {
    pub(crate) fn new(exit: Exit, message: impl ToString) -> Self {
        Self { exit, messages: vec![message.to_string()] }
    }

    pub(crate) fn usage(message: impl ToString) -> Self {
        Self::new(Exit::Usage, message)
    }

    /// The first failure's exit code, with the messages of them all.
    pub(crate) fn of_all(outcomes: impl IntoIterator<Item = Result<(), Self>>) -> Result<(), Self> {
        let failures = outcomes.into_iter().filter_map(Result::err);
        let joined =
            failures.reduce(|first, next| Self { messages: [first.messages, next.messages].concat(), ..first });
        joined.map_or(Ok(()), Err)
    }

    /// All its messages, on one line.
    pub(crate) fn text(&self) -> String {
        self.messages.join("; ")
    }

    /// As one message, which starts with what has failed.
    pub(crate) fn of_part(self, name: &str) -> Self {
        Self::new(self.exit, format!("{name}: {}", self.text()))
    }

    /// Returns the exit code.
    pub(crate) fn report(&self) -> u8 {
        self.messages.iter().for_each(|message| say("error", message));
        self.exit as u8
    }
}

impl From<&ferrybench_harness::Error> for Failure {
    fn from(error: &ferrybench_harness::Error) -> Self {
        let exit = if error.is_unavailable() { Exit::Unavailable } else { Exit::Broke };
        Self::new(if error.is_usage() { Exit::Usage } else { exit }, error)
    }
}

impl From<ferrybench_ranks::Error> for Failure {
    fn from(error: ferrybench_ranks::Error) -> Self {
        Self::from(&error.into())
    }
}

/// Tells of a failure, and returns the exit code.
pub(crate) fn conclude(outcome: &Result<(), Failure>) -> u8 {
    outcome.as_ref().map_or_else(Failure::report, |()| 0)
}

/// What is wrong with a command line, in one line.
pub(crate) fn usage_cause(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
}

pub(crate) fn warn(message: &str) {
    say("warning", message);
}

pub(crate) fn note(message: &str) {
    say("note", message);
}

fn say(kind: &str, message: &str) {
    // With standard error gone, the exit code is all that is left.
    let _ = io::stderr().write_all(format!("{kind}: {message}\n").as_bytes());
}
