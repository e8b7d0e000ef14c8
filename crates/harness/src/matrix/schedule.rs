//! Splits the pairs of a matrix into rounds whose pairs can run at the same time.

/// Two ranks, with the lower one first.
pub(super) type RankPair = [usize; 2];

/// Returns every pair once, in the fewest rounds in which no rank appears twice. This is a round-robin tournament by
/// the circle method: one rank stays fixed while the others rotate.
pub(super) fn round_robin(ranks: usize) -> impl Iterator<Item = Vec<RankPair>> {
    let circle = ranks.next_multiple_of(2) - 1;
    (0..circle).map(move |round| {
        let across = (1..=circle / 2).map(|step| [(round + step) % circle, (round + circle - step) % circle]);
        let pairs = across.chain((circle < ranks).then_some([round, circle]));
        pairs.map(|[first, second]| [first.min(second), first.max(second)]).collect()
    })
}

/// Splits pairs greedily into rounds in which no two pairs use the same resource. `resources` holds each rank's
/// resource, as a number below the number of ranks.
pub(super) fn pack(mut waiting: Vec<RankPair>, resources: &[usize]) -> impl Iterator<Item = Vec<RankPair>> {
    std::iter::from_fn(move || {
        let mut is_taken = vec![false; resources.len()];
        let fits = |pair: &mut RankPair| {
            let fits = pair.iter().all(|&rank| !is_taken[resources[rank]]);
            pair.iter().for_each(|&rank| is_taken[resources[rank]] |= fits);
            fits
        };
        Some(waiting.extract_if(.., fits).collect::<Vec<_>>()).filter(|round| !round.is_empty())
    })
}
