//! Decides which series (the repeats of one measurement) of the new results is compared with which series of the
//! baseline. The baseline and the new results are the two sides of a comparison.

use std::collections::HashSet;
use std::ptr;

use ferrybench_record::text::{format_list, format_size_range};
use itertools::Itertools;

use crate::hosts::{hosts, hosts_that_need};
use crate::series::ResultSeries;
use crate::subject::Subject;
use crate::table::{Fact, UNKNOWN};

/// A baseline series and the new series that it is compared with.
pub struct SeriesPairing<'a> {
    /// The baseline series, followed by the new series. At most one of them is `None`.
    pub sides: [Option<&'a ResultSeries<'a>>; 2],
    /// The host on the new side that has the series, or that should have it.
    pub(super) host: Option<&'a str>,
}

impl<'a> SeriesPairing<'a> {
    /// Returns the new series, or the baseline series if there is no new one.
    pub(super) fn new_or_base(&self) -> &'a ResultSeries<'a> {
        self.sides[1].or(self.sides[0]).expect("a pairing has a side")
    }
}

/// Pairs each baseline series with every new series that matches it. Series of either side that have no match get a
/// pairing with one side only, and the unmatched new series come last.
pub fn match_series<'a>(base: &'a [ResultSeries], new: &'a [ResultSeries]) -> Vec<SeriesPairing<'a>> {
    let (base_hosts, new_hosts, mut pairings) = (hosts(base), hosts(new), Vec::new());
    let hosts_are_disjoint = base_hosts.iter().all(|host| !new_hosts.contains(host));
    for series in base.iter().filter(|series| series.is_measurement()) {
        let counterpart = counterpart(series, base, new).unwrap_or(series.subject);
        let is_alike = |other: &ResultSeries, subject| other.subject_and_buffers() == (subject, series.buffers);
        let alike = |(side, subject): (&'a [ResultSeries], &'a Subject)| {
            side.iter().filter(move |other| is_alike(other, subject))
        };
        let (base, new) = ((base, series.subject), (new, counterpart));
        let hosts_with_case = |side| alike(side).map(|other| other.fact(Fact::Host)).unique().collect_vec();
        let series_on_host = |side, host| {
            alike(side).filter(|other| other.is_measurement() && other.fact(Fact::Host) == host).collect_vec()
        };
        // If the baseline has only one host, every new host is compared with it.
        let (own, is_collective) = (series.fact(Fact::Host), series.subject.benchmark.is_collective());
        let every_new_host =
            || hosts_that_need(new.0, |other| is_alike(other, counterpart)).into_iter().map(Some).collect();
        let targets = match (own, base_hosts.len()) {
            (Some(_), 1) if new_hosts.is_empty() => vec![None],
            (Some(_), 1) => every_new_host(),
            (None, 0) if series_on_host(new, None).is_empty() && !new_hosts.is_empty() => every_new_host(),
            // The sides have no host in common, because a scheduler may place each benchmark on a different host in
            // each job. If the baseline ran this benchmark on one host only, compare it with every new host that ran
            // it.
            // The same holds for a collective that ran on other nodes, even if the job's first two were the same.
            (Some(_), _) if hosts_are_disjoint || (is_collective && series_on_host(new, own).is_empty()) => {
                match (&hosts_with_case(base)[..], hosts_with_case(new)) {
                    ([_], others) if !others.is_empty() => others,
                    _ => vec![own],
                }
            }
            _ => vec![own],
        };
        for host in targets {
            let matches = matching_candidates(series, series_on_host(base, own), series_on_host(new, host));
            if matches.is_empty() {
                pairings.push(SeriesPairing { sides: [Some(series), None], host });
            }
            pairings.extend(matches.into_iter().map(|new| SeriesPairing { sides: [Some(series), Some(new)], host }));
        }
    }
    let paired: HashSet<_> = pairings.iter().filter_map(|pairing| pairing.sides[1]).map(ptr::from_ref).collect();
    let alone = new.iter().filter(|&series| !paired.contains(&ptr::from_ref(series)));
    pairings.extend(alone.map(|series| SeriesPairing { sides: [None, Some(series)], host: series.fact(Fact::Host) }));
    pairings
}

/// Returns the subject on the new side that a baseline series is compared with. It is the series' own, unless one side
/// does not state the number of ranks, as in most of OSU's logs. The error lists the rank counts that could be meant.
fn counterpart<'a>(
    series: &ResultSeries<'a>,
    base: &[ResultSeries<'a>],
    new: &[ResultSeries<'a>],
) -> Result<&'a Subject, Vec<&'a Subject>> {
    let has = |side: &[ResultSeries], subject| {
        side.iter().any(|other| other.subject_and_buffers() == (subject, series.buffers))
    };
    if !series.subject.benchmark.is_collective() || has(new, series.subject) {
        return Ok(series.subject);
    }
    // A subject that both sides have is compared with itself, and so is no candidate.
    let candidates = |side: &[ResultSeries<'a>], other_side, subject: &Subject| {
        let subjects = side.iter().filter(|other| other.buffers == series.buffers).map(|other| other.subject);
        subjects
            .filter(|other| other.differs_by_unknown_ranks(subject))
            .unique()
            .filter(|other| !has(other_side, other))
            .collect_vec()
    };
    match candidates(new, base, series.subject)[..] {
        [] => Ok(series.subject),
        [only] => candidates(base, new, only).into_iter().exactly_one().map(|_| only).map_err(Iterator::collect),
        ref several => Err(several.into()),
    }
}

/// Returns an error if one side does not state the number of ranks of a collective, and the other side has several.
pub fn reject_ambiguous_ranks(base: &[ResultSeries], new: &[ResultSeries]) -> Result<(), String> {
    let Some(subjects) = base.iter().find_map(|series| counterpart(series, base, new).err()) else { return Ok(()) };
    let counts = format_list(subjects.iter().filter_map(|subject| subject.ranks()).sorted(), 6);
    Err(format!(
        "one side does not say how many ranks ran {}, and the other has results for {counts} ranks; \
         give the number with --ranks",
        subjects[0].benchmark
    ))
}

/// Returns the candidates that match a baseline series. `siblings` are the baseline series with the same benchmark,
/// buffers and host. A fact (metadata such as the transport or the MPI version) must match only if one side has several
/// values of it. Otherwise a difference in that fact is the change that is being measured.
fn matching_candidates<'a>(
    series: &ResultSeries,
    mut siblings: Vec<&ResultSeries>,
    mut candidates: Vec<&'a ResultSeries<'a>>,
) -> Vec<&'a ResultSeries<'a>> {
    for fact in Fact::IDENTITY.into_iter().filter(|&fact| fact != Fact::Host) {
        let varies = |side: &[&ResultSeries]| !side.iter().map(|series| series.fact(fact)).all_equal();
        let (own, base_varies) = (series.fact(fact), varies(&siblings));
        siblings.retain(|sibling| sibling.fact(fact) == own);
        if (own.is_some() || base_varies || matches!(fact, Fact::Transport | Fact::Touch | Fact::Mps))
            && candidates.iter().any(|candidate| candidate.fact(fact) == own)
        {
            candidates.retain(|candidate| candidate.fact(fact) == own);
        } else if base_varies || varies(&candidates) {
            candidates.retain(|candidate| match (fact, own, candidate.fact(fact)) {
                // An OSU log is compared with ferrybench's default transport.
                (Fact::Transport, Some("mpi") | None, theirs) => theirs == Some("auto") && !base_varies,
                (Fact::Transport | Fact::Touch | Fact::Mps, ..) => false,
                // A fact that one side does not state matches any value.
                (_, own, theirs) => own.is_none() || theirs.is_none(),
            });
        }
    }
    candidates
}

/// Returns an error if several tables with unknown buffers agree in everything else. They could be repeats, but they
/// could also have measured different buffer pairs.
pub fn reject_ambiguous_buffers(side: &[ResultSeries]) -> Result<(), String> {
    let unknown = side.iter().filter(|series| series.buffers == UNKNOWN && !series.rows.is_empty());
    let alike =
        unknown.into_group_map_by(|series| (series.subject.to_string(), Fact::IDENTITY.map(|fact| series.fact(fact))));
    let ambiguous = alike.iter().filter(|(_, alike)| alike.len() > 1).min_by_key(|(key, _)| *key);
    let Some(((benchmark, _), several)) = ambiguous else { return Ok(()) };
    let (files, count) = (format_list(several.iter().map(|series| &series.tables[0].source), 3), several.len());
    Err(format!(
        "{files}: {count} {benchmark} tables do not say where their buffers were, so they may not be repeats; \
         pass --buffers with one pair, such as DD, or a list in table order, such as DD,DH"
    ))
}

/// Returns the error message for two sides that have nothing in common. It lists what each side contains.
pub fn no_match_message(base: &[ResultSeries], new: &[ResultSeries]) -> String {
    let holds = |side: &[ResultSeries]| {
        let sizes = |series: &ResultSeries| {
            Some(format_size_range(*series.rows.first_key_value()?.0, *series.rows.last_key_value()?.0))
        };
        format_list(
            side.iter().filter_map(|series| {
                let sizes = sizes(series).filter(|_| !series.tables[0].is_further_metric)?;
                Some(if series.subject.benchmark.has_size() {
                    format!("{} at {sizes}", series.run_name())
                } else {
                    series.run_name()
                })
            }),
            6,
        )
    };
    let unknown = base.iter().chain(new).any(|series| series.buffers == UNKNOWN);
    let hint = if unknown { "; specify unknown buffers with --buffers" } else { "" };
    format!("nothing matches: the base has {}; the new side has {}{hint}", holds(base), holds(new))
}
