//! Removes the runs and the nodes that must not shape a baseline. Each function returns what it removed, as phrases
//! that name the run or the node and give the reason.

use std::collections::{BTreeMap, HashSet};
use std::ptr;

use ferrybench_record::node_test::NodeTest;
use ferrybench_record::text::{format_list, sanitize_untruncated};
use itertools::Itertools;

use super::{MAX_NAMED, bounds, curves, inventory};
use crate::expect::devices::RAIL;
use crate::expect::matrix::host_of;
use crate::expect::selection::GroupedResults;
use crate::hosts::{names, overlap};
use crate::result_set::ResultSet;
use crate::series::{group_repeats, without_diagnostics};
use crate::table::{DataPoint, Fact, ResultTable, RunStatus};

/// The hosts to remove, each with the first reason that was found.
type BadHosts = BTreeMap<String, String>;

/// Removes the nodes that have a fault or an unusual inventory, and the runs that gave no valid and typical values.
pub(super) fn remove_unsound(results: &mut ResultSet) -> Result<Vec<String>, String> {
    let mut removed = results.missing_runs().map(|run| run.to_string()).collect_vec();
    results.skipped.retain(|case| !case.aborted);
    removed.extend(remove_hosts(results, &faulty_hosts(results)));
    removed.extend(remove_hosts(results, &unusual_hosts(&results.node_tests)?));
    results.tables.retain(|table| {
        let why = match table.status {
            Some(RunStatus::NotAResult) => "is not a result, because a device was emulated or a fault was injected",
            _ if table.points.iter().any(DataPoint::failed) => "received wrong data",
            _ => return !table.has_aborted(),
        };
        removed.push(format!("{}: its run of {} {} {why}", table.source, table.subject.case_name(), table.buffers()));
        false
    });
    results.matrices.retain(|matrix| {
        let why = matrix.notes.not_a_result().map(|_| "is not a result").or((!matrix.complete).then_some("aborted"));
        removed.extend(why.map(|why| format!("a matrix on {}, which {why}", host_of(matrix))));
        why.is_none()
    });
    removed.extend(remove_atypical_runs(results)?);
    Ok(removed.into_iter().unique().collect())
}

/// Removes the hosts that the criteria are meant to reject, because they are far slower than most others.
pub(super) fn remove_slow_hosts(results: &mut ResultSet) -> Result<Vec<String>, String> {
    let grouped = GroupedResults::new(results)?;
    let slow: BadHosts = curves::collect(&grouped).0.iter().flat_map(bounds::slow_hosts).collect();
    // If that is true of half of the hosts, it is their noise.
    let is_minority = 2 * slow.keys().flat_map(|host| names(host)).unique().count()
        < grouped.hosts().into_iter().flat_map(names).unique().count();
    Ok(if is_minority { remove_hosts(results, &slow) } else { Vec::new() })
}

/// Removes hosts. If other pairs of nodes have measured their rails, it also removes the other node of each job, which
/// would lack that result.
fn remove_hosts(results: &mut ResultSet, bad: &BadHosts) -> Vec<String> {
    let mut bad = bad.clone();
    let rails = results.tables.iter().filter(|table| table.subject.param(RAIL).is_some());
    let (lost, kept): (Vec<_>, Vec<_>) =
        rails.filter_map(|table| table.fact(Fact::Host)).unique().partition(|pair| includes_any(pair, &bad));
    let partners = lost.iter().flat_map(|pair| names(pair)).filter(|host| !includes_any(host, &bad));
    let partners =
        partners.filter(|host| !kept.is_empty() && !kept.iter().any(|pair| overlap(pair, host))).collect_vec();
    bad.extend(partners.into_iter().map(|host| (host.into(), "the other node of its job was left out".into())));
    results.tables.retain(|table| !table.fact(Fact::Host).is_some_and(|host| includes_any(host, &bad)));
    results.matrices.retain(|matrix| !includes_any(&host_of(matrix), &bad));
    results.node_tests.retain(|test| !includes_any(&test.inventory.host, &bad));
    bad.iter().map(|(host, why)| format!("{host}: {why}")).collect()
}

fn includes_any(hosts: &str, bad: &BadHosts) -> bool {
    bad.keys().any(|other| overlap(hosts, other))
}

/// Returns the hosts with a fault in a node test or a matrix, or with wrong data.
fn faulty_hosts(results: &ResultSet) -> BadHosts {
    let of_tests = results.node_tests.iter().filter_map(|NodeTest { inventory, findings, .. }| {
        let fault = findings.iter().find(|finding| finding.is_fault)?;
        let devices = fault.devices.iter().map(|device| format!("{}: ", inventory.describe(device))).join("");
        Some((inventory.host.clone(), format!("it has a fault: {devices}{}", fault.text)))
    });
    let of_matrices =
        results.matrices.iter().filter(|matrix| matrix.has_findings() && matrix.notes.not_a_result().is_none());
    let of_matrices = of_matrices.map(|matrix| (host_of(matrix), "its matrix has a slow or a failed pair".into()));
    let of_runs = results.tables.iter().filter(|table| table.status != Some(RunStatus::NotAResult));
    let of_runs = of_runs.filter(|table| table.points.iter().any(DataPoint::failed)).filter_map(|table| {
        let why = format!("{} {} received wrong data in {}", table.subject.case_name(), table.buffers(), table.source);
        Some((table.fact(Fact::Host)?.into(), why))
    });
    of_tests.chain(of_matrices).chain(of_runs).unique_by(|(host, _)| host.clone()).collect()
}

/// Returns the hosts whose inventory differs from that of most. Fails if no inventory has a majority.
fn unusual_hosts(tests: &[NodeTest]) -> Result<BadHosts, String> {
    let kinds =
        tests.iter().map(|test| (inventory::lines(&test.inventory), &test.inventory.host)).unique().collect_vec();
    let hosts_by_kind = kinds.iter().map(|(lines, host)| (lines, host)).into_group_map();
    let own_lines = |lines: &[String], other: &[String]| lines.iter().filter(|line| !other.contains(line)).join(", ");
    let Some((usual, _)) = hosts_by_kind.iter().find(|(_, hosts)| 2 * hosts.len() > kinds.len()) else {
        let common = kinds.iter().flat_map(|(lines, _)| lines).cloned();
        let common = common.filter(|line| kinds.iter().all(|(lines, _)| lines.contains(line))).collect_vec();
        let each = hosts_by_kind.iter().sorted_by_key(|(_, hosts)| *hosts).take(MAX_NAMED);
        let each =
            each.map(|(lines, hosts)| format!("{} ({})", format_list(hosts, 3), own_lines(lines, &common))).join("; ");
        let why = format!("the inventories differ, so make a baseline for each kind of node: {each}");
        return if kinds.is_empty() { Ok(BadHosts::new()) } else { Err(sanitize_untruncated(&why)) };
    };
    let unusual = kinds.iter().filter(|(lines, _)| lines != *usual).map(|(lines, host)| {
        let (own, others) = (own_lines(lines, usual), own_lines(usual, lines));
        ((*host).clone(), format!("its inventory ({own}) differs from that of most nodes ({others})"))
    });
    Ok(unusual.collect())
}

/// Removes the runs that end before the other repeats or are many times slower, with all of their metrics.
fn remove_atypical_runs(results: &mut ResultSet) -> Result<Vec<String>, String> {
    let (mut removed, mut atypical) = (Vec::new(), HashSet::<*const ResultTable>::new());
    for series in without_diagnostics(group_repeats(&results.tables)?) {
        let slow = series.outliers().into_iter().map(|outlier| (outlier.table, outlier.description()));
        let truncated =
            series.truncated_runs().map(|(table, _)| (table, format!("a run in {} ends early", table.source)));
        for (table, why) in slow.chain(truncated) {
            atypical.insert(ptr::from_ref(table));
            removed.push(format!("a repeat of {}: {why}", series.run_name()));
        }
    }
    let runs = results.tables.chunk_by(|_, next| next.is_further_metric);
    let kept = runs.flat_map(|run| vec![!run.iter().any(|table| atypical.contains(&ptr::from_ref(table))); run.len()]);
    let mut kept = kept.collect_vec().into_iter();
    results.tables.retain(|_| kept.next().unwrap_or(true));
    Ok(removed)
}
