//! Reduces the times of all ranks of a collective to the few ranks that stand out, so that a table stays small however
//! many ranks there are.

use ferrybench_record::benchmark::is_valid_value;
use ferrybench_record::text::{format_nonempty_list, sanitize};
use ferrybench_record::{RankRecord, RankTimes};
use itertools::Itertools;

use crate::table::RankSpread;

/// The most stragglers that are named at one size.
const MAX_NAMED_STRAGGLERS: usize = 4;

/// Returns the fastest rank, the slowest rank and the stragglers, or `None` if no rank has a plausible time.
pub(super) fn rank_spread(times: &RankTimes, ranks: &[RankRecord]) -> Option<RankSpread> {
    let valid = times.mean_us.iter().copied().enumerate().filter(|&(_, time)| is_valid_value(time));
    let extremes: [_; 2] = valid.minmax_by(|a, b| a.1.total_cmp(&b.1)).into_option()?.into();
    let [fastest, slowest] = extremes.map(|(rank, time)| (rank_name(rank, ranks), time));
    let stragglers = times.stragglers.iter().map(|&rank| rank_name(rank, ranks));
    Some(RankSpread { fastest, slowest, stragglers: format_nonempty_list(stragglers, MAX_NAMED_STRAGGLERS) })
}

/// Returns a name such as `rank 3 on node2`.
fn rank_name(rank: usize, ranks: &[RankRecord]) -> String {
    ranks
        .get(rank)
        .map_or_else(|| format!("rank {rank}"), |record| sanitize(&format!("rank {rank} on {}", record.host)))
}
