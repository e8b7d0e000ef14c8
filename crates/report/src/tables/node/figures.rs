//! Arranges the figures of one node in tables.

use std::cmp::{Ordering, Reverse};

use ferrybench_record::inventory::Device;
use ferrybench_record::node_test::{LinkResult, LinkTest, LinkVerdict, NodeTest};
use ferrybench_record::{Metric, text};
use itertools::{Itertools, chain};

use crate::tables::matrix::MAX_GRID_RANKS;
use crate::text_table::{Cell, TextTable};

/// Returns the tables that have rows. The text of `test` must be sanitized.
pub(crate) fn tables(test: &NodeTest) -> Vec<TextTable> {
    use LinkTest::{FromHost, Loopback, LoopbackMessageRate, Rail, RailMessageRate, ToHost};
    let of_port = |bandwidth, rate| [(bandwidth, "bandwidth"), (rate, "message rate")];
    let tables = [
        by_devices(test, "Host memory", "GPU", [(FromHost, "from the host"), (ToHost, "to the host")]),
        host_to_host(test),
        pair_grid(test, false),
        pair_grid(test, true),
        pair_summary(test),
        by_devices(test, "Loopback through each GPU's port", "path", of_port(Loopback, LoopbackMessageRate)),
        by_devices(test, "Rails to the other node", "path", of_port(Rail, RailMessageRate)),
        collectives(test),
    ];
    let mut tables = tables.into_iter().flatten().collect_vec();
    if let Some(first) = tables.first_mut().filter(|_| test.links.iter().any(|link| share(link).is_some())) {
        first.footnotes.push("A percentage is the share of the path's line rate.".into());
    }
    tables
}

/// Returns the word that marks a figure with this verdict.
pub(crate) fn mark(verdict: LinkVerdict) -> Option<&'static str> {
    match verdict {
        LinkVerdict::Ok => None,
        LinkVerdict::NotJudged => Some("not judged"),
        LinkVerdict::Inconclusive => Some("INCONCLUSIVE"),
        LinkVerdict::Slow => Some("SLOW"),
        LinkVerdict::Failed => Some("FAILED"),
        LinkVerdict::WrongData => Some("WRONG DATA"),
    }
}

/// Formats a figure with its share of the line rate and its mark, as in `26.0 GB/s (41%) SLOW`.
pub(crate) fn figure(link: &LinkResult) -> String {
    let value = link.value.map(|value| Metric { unit: link.unit, ..Metric::BANDWIDTH }.format(value));
    marked(link, chain!(value, share(link)))
}

fn share(link: &LinkResult) -> Option<String> {
    Some(format!("({:.0}%)", 100.0 * link.value? / link.line_rate.filter(|&rate| rate > 0.0)?))
}

fn marked(link: &LinkResult, words: impl IntoIterator<Item = String>) -> String {
    let text = words.into_iter().chain(mark(link.verdict).map(Into::into)).join(" ");
    if text.is_empty() { "-".into() } else { text }
}

fn cell(link: &LinkResult, text: String) -> Cell {
    Cell { text, is_failure: link.verdict >= LinkVerdict::Slow }
}

/// Returns the figures of one kind whose devices are `wanted`, from the worst to the best.
pub(crate) fn worst_first(
    test: &NodeTest,
    (kind, all_at_once): (LinkTest, bool),
    wanted: impl Fn(&[Device]) -> bool,
) -> Vec<&LinkResult> {
    let links = test.links.iter().filter(|link| (link.kind, link.all_at_once) == (kind, all_at_once));
    let key = |link: &LinkResult| (Reverse(link.verdict.max(LinkVerdict::NotJudged)), link.value);
    let links = links.filter(|link| wanted(&link.devices));
    links.sorted_by(|first, second| key(first).partial_cmp(&key(second)).unwrap_or(Ordering::Equal)).collect()
}

/// Returns the median of sorted figures, which is the worse one of two.
pub(crate) fn median<'a>(links: &[&'a LinkResult]) -> Option<&'a LinkResult> {
    links.get(links.len().saturating_sub(1) / 2).copied()
}

/// Returns a table with a row for each set of devices, and columns for each kind of figure alone and all at once.
fn by_devices(test: &NodeTest, title: &str, heading: &str, kinds: [(LinkTest, &str); 2]) -> Option<TextTable> {
    let links = test.links.iter().filter(|link| kinds.iter().any(|(kind, _)| *kind == link.kind));
    let found = links.into_grouping_map_by(|link| (&link.devices, link.kind, link.all_at_once));
    let found = found.max_by_key(|_, link| link.verdict);
    let columns = kinds.into_iter().cartesian_product([false, true]);
    let columns = columns.filter(|&((kind, _), all)| found.keys().any(|key| (key.1, key.2) == (kind, all)));
    let columns = columns.collect_vec();
    let rows = found.keys().map(|key| key.0).sorted().dedup().map(|devices| {
        let figures = columns.iter().map(|&((kind, _), all)| {
            found.get(&(devices, kind, all)).map_or("-".into(), |link| cell(link, figure(link)))
        });
        let name = if devices.is_empty() { "all".into() } else { text::format_list(devices, 2) };
        chain!([Cell::from(name)], figures).collect_vec()
    });
    let headings = columns.iter().map(|&((kind, name), all)| match all {
        false => name.into(),
        true if columns.contains(&((kind, name), false)) => "all at once".into(),
        true => format!("{name}, all at once"),
    });
    TextTable::new(title, chain!([heading.to_owned()], headings), rows).nonempty()
}

/// Returns the grid of all pairs. That of the pairs at once is left out unless it has a figure to point at.
fn pair_grid(test: &NodeTest, all_at_once: bool) -> Option<TextTable> {
    let (links, gpus) = (worst_first(test, (LinkTest::GpuToGpu, all_at_once), |_| true), test.inventory.gpus.len());
    let worst = links.first()?.verdict;
    if gpus > MAX_GRID_RANKS || (all_at_once && worst <= LinkVerdict::NotJudged) {
        return None;
    }
    let rows = (0..gpus).map(|from| {
        let figures = (0..gpus).map(|to| {
            links.iter().find(|link| link.devices == [from, to].map(Device::Gpu)).map_or("-".into(), |link| {
                let value = link.value.map(|value| text::format_number(value / 1e3));
                // The summary below the grid says that its figures were not judged.
                let text = value.clone().filter(|_| link.verdict == LinkVerdict::NotJudged);
                cell(link, text.unwrap_or_else(|| marked(link, value)))
            })
        });
        chain!([Cell::from(from.to_string())], figures).collect_vec()
    });
    let when = if all_at_once { "all at once" } else { "one pair at a time" };
    let headings = chain!(["GPU".into()], (0..gpus).map(|gpu| gpu.to_string()));
    TextTable::new(format!("GPU to GPU, {when}, in GB/s from the row to the column"), headings, rows).nonempty()
}

fn pair_summary(test: &NodeTest) -> Option<TextTable> {
    let rows = [(false, "one at a time"), (true, "all at once")].into_iter().filter_map(|(all, name)| {
        let links = worst_first(test, (LinkTest::GpuToGpu, all), |_| true);
        let figures = [*links.first()?, median(&links)?, *links.last()?].map(|link| cell(link, figure(link)));
        Some(chain!([Cell::from(name)], figures))
    });
    TextTable::new("GPU to GPU", ["pairs", "worst", "median", "best"], rows).nonempty()
}

fn host_to_host(test: &NodeTest) -> Option<TextTable> {
    let links = test.links.iter().filter(|link| link.kind == LinkTest::HostToHost);
    let rows = links.map(|link| ["between two cores".into(), cell(link, figure(link))]);
    TextTable::new("Host memory", ["path", "bandwidth"], rows).nonempty()
}

fn collectives(test: &NodeTest) -> Option<TextTable> {
    let rows = test.links.iter().filter_map(|link| {
        let [name, gpus] = match link.kind {
            LinkTest::Allreduce => ["allreduce", "this node"],
            LinkTest::Alltoall => ["alltoall", "this node"],
            LinkTest::AllreduceBetweenNodes => ["allreduce", "both nodes"],
            LinkTest::AlltoallBetweenNodes => ["alltoall", "both nodes"],
            _ => return None,
        };
        Some([name.into(), gpus.into(), cell(link, figure(link))])
    });
    TextTable::new("NCCL", ["collective", "GPUs of", "busbw"], rows).nonempty()
}
