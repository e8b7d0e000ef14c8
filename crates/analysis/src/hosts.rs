//! The hosts of results. The fact `Host` of a run on several nodes lists them all, as in `a and b`, and such a list
//! counts as one host wherever results are matched or checked.

use std::collections::HashSet;
use std::sync::Arc;

use ferrybench_record::labels::MAX_LISTED_HOSTS;
use ferrybench_record::text::sanitize_untruncated;
use itertools::Itertools;

use crate::series::ResultSeries;
use crate::table::Fact;

/// What separates the names in the fact.
pub(crate) const SEPARATOR: &str = " and ";

/// Returns the distinct hosts of the series, in order of first appearance.
pub(crate) fn hosts<'a>(all: &[ResultSeries<'a>]) -> Vec<&'a str> {
    all.iter().filter_map(|series| series.fact(Fact::Host)).unique().collect()
}

/// Returns the hosts that should each have a result that is `wanted`.
///
/// One job runs its collectives on all of its nodes and its other benchmarks on two, and a scaling study uses several
/// subsets. So a list of nodes needs no such result if it overlaps a list that has one, and one of the two is there
/// only for collectives.
pub(crate) fn hosts_that_need<'a>(all: &[ResultSeries<'a>], wanted: impl Fn(&ResultSeries) -> bool) -> Vec<&'a str> {
    let is_collective = |series: &ResultSeries| series.subject.benchmark.is_collective();
    let hosts_of = |test: &dyn Fn(&ResultSeries) -> bool| -> HashSet<_> {
        all.iter().filter(|series| test(series)).filter_map(|series| series.fact(Fact::Host)).collect()
    };
    if !all.iter().any(is_collective) {
        return hosts(all);
    }
    let mut needed = hosts_of(&wanted);
    let covered: HashSet<_> = needed.iter().flat_map(|host| names(host)).collect();
    if !all.iter().any(|series| wanted(series) && is_collective(series)) {
        needed.extend(hosts_of(&|series| !is_collective(series)));
    }
    let is_needed = |host: &&str| needed.contains(host) || !names(host).any(|name| covered.contains(name));
    hosts(all).into_iter().filter(is_needed).collect()
}

/// Returns the host names in a fact, without an ending such as `504 more`.
pub(crate) fn names(host: &str) -> impl Iterator<Item = &str> {
    host.split(SEPARATOR).filter(|name| !name.contains(' '))
}

/// Returns whether two lists of hosts have a name in common.
pub(crate) fn overlap(first: &str, second: &str) -> bool {
    names(first).any(|name| names(second).contains(&name))
}

/// Converts the abbreviated host list of a large job, such as `a, b and 30 more`, into facts. The number of `nodes` is
/// among them unless the list shows it.
pub(crate) fn host_list_fact(list: &str, nodes: usize) -> impl Iterator<Item = (Fact, String)> + use<> {
    let host = list.replace(", ", SEPARATOR);
    let count = (names(&host).count() != nodes).then(|| (Fact::NodeCount, nodes.to_string()));
    [(Fact::Host, host)].into_iter().chain(count)
}

/// Joins the distinct hosts of a job's ranks, if they are so many that its fact may leave some out.
pub(crate) fn long_host_list<'a>(of_ranks: impl Iterator<Item = &'a String>) -> Option<Arc<str>> {
    let hosts = of_ranks.unique().collect_vec();
    (hosts.len() > MAX_LISTED_HOSTS).then(|| sanitize_untruncated(&hosts.iter().join(SEPARATOR)).into())
}
