//! Applies `--ranks` to the tables of collectives whose files do not state the number of ranks.

use ferrybench_record::labels::RANKS;

use crate::result_set::ResultSet;

/// Gives `ranks` to every table of a collective that lacks the number, and returns whether there were any.
pub fn assign_ranks(inputs: &mut [ResultSet], ranks: usize) -> bool {
    let subjects = inputs.iter_mut().flat_map(|input| &mut input.tables).map(|table| &mut table.subject);
    let mut lacking = subjects.filter(|subject| subject.lacks_ranks()).peekable();
    let needed = lacking.peek().is_some();
    lacking.for_each(|subject| subject.add_param(RANKS, ranks));
    needed
}
