//! The number of ranks that a command accepts.

use ferrybench_harness::{Plan, RankCount};

use crate::shutdown::Failure;

/// The most ranks of a collective. Rank 0 has a connection to each, and sends each the list of all nodes.
const MAX_COLLECTIVE_RANKS: usize = 8192;

/// A constraint on the number of ranks.
#[derive(Clone, Copy)]
pub(crate) struct RankRule {
    pub(crate) count: RankCount,
    /// The number of ranks that `--ranks`, `--gpus` or `--cpus` requested.
    pub(crate) requested: Option<usize>,
}

impl RankRule {
    /// Fails if the number of ranks that were `started` violates this rule.
    pub(crate) fn check(self, started: usize) -> Result<(), Failure> {
        let requirement = match (self.count, self.requested) {
            (RankCount::Two, _) if started != 2 => "2 ranks".into(),
            (_, Some(requested)) if requested != started => {
                let why = format!("--ranks, --gpus or --cpus is for {requested} ranks, and {started} were started");
                return Err(Failure::usage(why));
            }
            (RankCount::Even, _) if started > Plan::MAX_RANKS => return Self::check_pairwise(started),
            _ if started > MAX_COLLECTIVE_RANKS => format!("at most {MAX_COLLECTIVE_RANKS} ranks"),
            (RankCount::Even, _) if started % 2 == 1 => "an even number of ranks".into(),
            _ => return Ok(()),
        };
        Err(wrong_count(&requirement, started))
    }

    /// Fails if more ranks were `started` than a command that measures pairs of them can take. Such a command calls it
    /// if its rule accepts any number, as that of a collective does.
    pub(crate) fn check_pairwise(started: usize) -> Result<(), Failure> {
        if started > Plan::MAX_RANKS {
            Err(wrong_count(&format!("at most {} ranks", Plan::MAX_RANKS), started))
        } else {
            Ok(())
        }
    }
}

fn wrong_count(requirement: &str, started: usize) -> Failure {
    Failure::unavailable(format!("this command needs {requirement}, but the launcher started {started}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collective_takes_more_ranks_than_a_command_that_measures_pairs() {
        let accepts = |count, started| RankRule { count, requested: None }.check(started).is_ok();
        assert_eq!([4096, 8192, 8193].map(|started| accepts(RankCount::Any, started)), [true, true, false]);
        assert_eq!([1024, 1026].map(|started| accepts(RankCount::Even, started)), [true, false]);
        assert_eq!([1024, 1025].map(|started| RankRule::check_pairwise(started).is_ok()), [true, false]);
    }
}
