//! Which series of the new side answers which of the base.

use std::ptr;

use itertools::Itertools;

use super::Sides;
use crate::series::Series;
use crate::table::{Fact, UNKNOWN};
use crate::text::list;

/// Each series of the base with each of its partners or alone, and then the new ones that have no partner.
pub(crate) fn pairs<'a>(base: &'a [Series], new: &'a [Series]) -> Vec<Sides<'a>> {
    let mut pairs = Vec::new();
    for series in base.iter().filter(|series| series.is_result()) {
        let partners = partners(series, base, new);
        pairs.extend(partners.is_empty().then_some([Some(series), None]));
        pairs.extend(partners.into_iter().map(|partner| [Some(series), Some(partner)]));
    }
    let is_paired = |series| pairs.iter().any(|[_, new]| new.is_some_and(|new| ptr::eq(new, series)));
    let alone = new.iter().filter(|series| !is_paired(*series)).map(|series| [None, Some(series)]).collect_vec();
    [pairs, alone].concat()
}

/// The new series, or the base's if there is none.
pub(super) fn either<'a>(sides: &Sides<'a>) -> &'a Series<'a> {
    sides[1].or(sides[0]).expect("a pair has a side")
}

/// A fact has to match only where one side has several values of it. Elsewhere it is what changed.
fn partners<'a>(series: &Series, base: &'a [Series], new: &'a [Series]) -> Vec<&'a Series<'a>> {
    let alike = |side: &'a [Series]| {
        side.iter().filter(|other| other.subject() == series.subject() && other.is_result()).collect_vec()
    };
    let (mut siblings, mut candidates) = (alike(base), alike(new));
    for fact in Fact::IDENTITY {
        let varies = |side: &[&Series]| !side.iter().map(|series| series.fact(fact)).all_equal();
        let (own, base_varies) = (series.fact(fact), varies(&siblings));
        siblings.retain(|sibling| sibling.fact(fact) == own);
        if candidates.iter().any(|candidate| candidate.fact(fact) == own) {
            candidates.retain(|candidate| candidate.fact(fact) == own);
        } else if base_varies || varies(&candidates) {
            candidates.retain(|candidate| match (fact, own, candidate.fact(fact)) {
                // One host is the measure of all others.
                (Fact::Host, ..) => !base_varies,
                // An OSU log is held against our default.
                (Fact::Transport, Some("mpi") | None, theirs) => theirs == Some("auto") && !base_varies,
                (Fact::Transport, ..) => false,
                (_, own, theirs) => own.is_none() || theirs.is_none(),
            });
        }
    }
    candidates
}

/// Tables that would be repeats if their buffers were known may as well be of different pairs.
pub(crate) fn refuse_unknown(side: &[Series]) -> Result<(), String> {
    let unknown = side.iter().filter(|series| series.buffers == UNKNOWN);
    let alike =
        unknown.into_group_map_by(|series| (series.kind.to_string(), Fact::IDENTITY.map(|fact| series.fact(fact))));
    let Some(((kind, _), several)) = alike.iter().filter(|(_, alike)| alike.len() > 1).min_by_key(|(key, _)| *key)
    else {
        return Ok(());
    };
    Err(format!(
        "{}: {} {kind} tables do not say where their buffers were, so they may not be repeats; \
         pass --buffers with one pair, such as DD, or a list in table order, such as DD,DH",
        list(several.iter().map(|series| &series.tables[0].source), 3),
        several.len()
    ))
}

/// Why there is nothing to compare.
pub(crate) fn mismatch(base: &[Series], new: &[Series]) -> String {
    let holds = |side: &[Series]| {
        let sizes = |series: &Series| {
            Some(crate::text::sizes(*series.rows.first_key_value()?.0, *series.rows.last_key_value()?.0))
        };
        list(side.iter().filter_map(|series| Some(format!("{} at {}", series.name(), sizes(series)?))), 6)
    };
    let unknown = base.iter().chain(new).any(|series| series.buffers == UNKNOWN);
    let hint = if unknown { "; --buffers settles unknown buffers" } else { "" };
    format!("nothing matches: the base has {}; the new side has {}{hint}", holds(base), holds(new))
}
