//! Selects the two ranks that run the pt2pt cases of a command that was started on more than two, and names them.

use ferrybench_bootstrap::Group;
use ferrybench_harness::Plan;
use ferrybench_record::{Note, NoteCode};

/// Returns the rank that runs the pt2pt cases with rank 0, or `None` if the group has no ranks besides those two.
pub(crate) fn partner_in(group: &Group) -> Option<usize> {
    (group.size() > Plan::RANKS_PER_PAIR).then(|| group.partner_of_root())
}

/// Returns a note that names the pair, if the group has other ranks too.
pub(crate) fn note(group: &Group) -> Option<Note> {
    let (partner, size) = (partner_in(group)?, group.size());
    let [first, second] = [0, partner].map(|rank| &group.node(rank).host);
    let text = format!("of the {size} ranks, rank 0 on {first} and rank {partner} on {second} run the pt2pt cases");
    Some(NoteCode::Configuration.info(text))
}
