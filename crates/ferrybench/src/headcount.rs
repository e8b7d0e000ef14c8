//! How many ranks a run takes.

use ferrybench_harness::Plan;

use crate::failure::{Exit, Failure};

#[derive(Clone, Copy)]
pub(crate) enum Headcount {
    Pair,
    /// An even number, and the one that was asked for if any was.
    Pairs(Option<usize>),
    /// Any number, likewise.
    Any(Option<usize>),
}

impl Headcount {
    pub(crate) fn asked(self) -> Option<usize> {
        if let Self::Pairs(asked) | Self::Any(asked) = self { asked } else { None }
    }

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
