//! The number of ranks that a command accepts.

use ferrybench_harness::Plan;

use crate::failure::{Exit, Failure};

/// A constraint on the number of ranks.
#[derive(Clone, Copy)]
pub(crate) enum Headcount {
    /// Exactly two ranks.
    Pair,
    /// An even number of ranks. The value is the number that the user requested, if any.
    Pairs(Option<usize>),
    /// Any number of ranks. The value is the number that the user requested, if any.
    Any(Option<usize>),
}

impl Headcount {
    /// Returns the number of ranks that `--ranks`, `--gpus` or `--cpus` requested.
    pub(crate) fn asked(self) -> Option<usize> {
        if let Self::Pairs(asked) | Self::Any(asked) = self { asked } else { None }
    }

    /// Fails if the number of ranks that were `started` violates this rule.
    pub(crate) fn admit(self, started: usize) -> Result<(), Failure> {
        let takes = match (self, self.asked()) {
            (Self::Pair, _) if started != Plan::RANKS => format!("{} ranks", Plan::RANKS),
            (_, Some(asked)) if asked != started => {
                return Err(Failure::usage(format!(
                    "--ranks, --gpus or --cpus is for {asked} ranks, and {started} were started"
                )));
            }
            _ if started > Plan::MAX_RANKS => format!("at most {} ranks", Plan::MAX_RANKS),
            (Self::Pairs(_), _) if started % 2 == 1 => "an even number of ranks".into(),
            _ => return Ok(()),
        };
        Err(Failure::new(Exit::Unavailable, format!("this takes {takes}, and the launcher started {started}")))
    }
}
