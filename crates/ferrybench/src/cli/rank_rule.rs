//! The number of ranks that a command accepts.

use ferrybench_harness::Plan;

use crate::shutdown::failure::{Exit, Failure};

/// A constraint on the number of ranks.
#[derive(Clone, Copy)]
pub(crate) enum RankRule {
    /// Exactly two ranks.
    Two,
    /// An even number of ranks. The value is the number that the user requested, if any.
    Even(Option<usize>),
    /// Any number of ranks. The value is the number that the user requested, if any.
    Any(Option<usize>),
}

impl RankRule {
    /// Returns the number of ranks that `--ranks`, `--gpus` or `--cpus` requested.
    pub(crate) fn requested(self) -> Option<usize> {
        if let Self::Even(requested) | Self::Any(requested) = self { requested } else { None }
    }

    /// Fails if the number of ranks that were `started` violates this rule.
    pub(crate) fn check(self, started: usize) -> Result<(), Failure> {
        let requirement = match (self, self.requested()) {
            (Self::Two, _) if started != 2 => "2 ranks".into(),
            (_, Some(requested)) if requested != started => {
                return Err(Failure::usage(format!(
                    "--ranks, --gpus or --cpus is for {requested} ranks, and {started} were started"
                )));
            }
            _ if started > Plan::MAX_RANKS => format!("at most {} ranks", Plan::MAX_RANKS),
            (Self::Even(_), _) if started % 2 == 1 => "an even number of ranks".into(),
            _ => return Ok(()),
        };
        Err(Failure::new(
            Exit::Unavailable,
            format!("this command needs {requirement}, but the launcher started {started}"),
        ))
    }
}
