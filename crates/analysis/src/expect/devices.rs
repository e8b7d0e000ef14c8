//! The parameters by which `ferry suite --whole-node` says which devices a run measured, as in `gpu=3 nic=mlx5_3`.

use ferrybench_record::inventory::{Device, Inventory};
use ferrybench_record::node_test::{LinkTest, NodeTest};
use itertools::Itertools;

use super::criterion::Criterion;
use crate::hosts::names;
use crate::result_set::ResultSet;
use crate::series::ResultSeries;
use crate::subject::{ANY_VALUE, Subject, find_param};
use crate::table::{Fact, ResultTable};

const GPU: &str = "gpu";
/// The port of a run in loopback.
const NIC: &str = "nic";
/// The port of a run between two nodes.
pub(super) const RAIL: &str = "rail";
/// The parameters that name one device.
pub(super) const DEVICE_KEYS: [&str; 3] = [GPU, NIC, RAIL];
/// The parameters of the runs whose messages cross one NIC, or all of them at once.
const NIC_KEYS: [&str; 4] = [NIC, RAIL, "nics", "rails"];
/// The transports of those runs.
const NIC_TRANSPORTS: [&str; 3] = ["gdr", "ofi", "verbs"];

/// Returns whether a run with these parameters was sent through NICs on purpose.
pub(super) fn crosses_nic(params: &str) -> bool {
    NIC_KEYS.iter().any(|key| find_param(params.split(' '), key).is_some())
}

/// Returns whether a criterion may apply to a run with these parameters. A run through NICs is far slower than one
/// between the GPUs of a node, so a criterion must ask for it.
pub(super) fn admits(criterion: &Criterion, params: &str) -> bool {
    !crosses_nic(params)
        || NIC_KEYS.iter().any(|key| criterion.subject.param(key).is_some())
        || criterion.transport.as_deref().is_some_and(|transport| NIC_TRANSPORTS.contains(&transport))
}

/// Returns whether a criterion has a parameter that only a whole-node test gives its runs.
pub(super) fn names_a_device(criterion: &Criterion) -> bool {
    [GPU, "gpus"].iter().chain(&NIC_KEYS).any(|key| criterion.subject.param(key).is_some())
}

/// Returns whether results that differ in this `key=value` word are reported in one row.
pub(super) fn is_pooled(criterion: &Criterion, param: &str) -> bool {
    let key = param.split('=').next().unwrap_or_default();
    DEVICE_KEYS.contains(&key) || criterion.subject.param(key) == Some(ANY_VALUE)
}

/// Returns the tests of the node whose devices the parameters of a run name. Of two nodes, that is the first.
fn node_tests<'a>(results: &'a ResultSet, table: &'a ResultTable) -> impl Iterator<Item = &'a NodeTest> {
    let host = table.fact(Fact::Host).and_then(|host| names(host).next());
    results.node_tests.iter().filter(move |test| Some(&*test.inventory.host) == host)
}

/// Returns the GPU and the port that the parameters of a run name.
fn devices_of(subject: &Subject) -> Vec<Device> {
    let gpu = subject.param(GPU).and_then(|index| index.parse().ok()).map(Device::Gpu);
    gpu.into_iter().chain(subject.param(NIC).or(subject.param(RAIL)).map(|name| Device::Port(name.into()))).collect()
}

/// Names the GPU and the port of a series, if it has such parameters.
pub(super) fn describe(results: &ResultSet, series: &ResultSeries) -> Option<String> {
    let unknown = Inventory::default();
    let inventory = node_tests(results, series.tables[0]).next().map_or(&unknown, |test| &test.inventory);
    let names = devices_of(series.subject).iter().map(|device| inventory.describe(device)).join(" with ");
    (!names.is_empty()).then_some(names)
}

/// Names a GPU of the inventory that none of the `selected` series measured, if the criterion is about every device. A
/// GPU without a NIC needs no result through one, and NICs with host buffers need no GPU.
pub(super) fn gpu_without_result(
    results: &ResultSet,
    criterion: &Criterion,
    selected: &[&ResultSeries],
) -> Option<String> {
    let wanted = DEVICE_KEYS.iter().filter_map(|key| criterion.subject.param(key));
    wanted.dedup().eq([ANY_VALUE]).then_some(())?;
    let inventory = &node_tests(results, selected.first()?.tables[0]).next()?.inventory;
    selected[0].subject.param(GPU)?;
    let needs_nic = selected.iter().all(|series| crosses_nic(&series.subject.params));
    let measured = selected.iter().filter_map(|series| series.subject.param(GPU)?.parse().ok()).collect::<Vec<usize>>();
    let mut needed = inventory.gpus.iter().positions(|gpu| !needs_nic || gpu.nearest_port.is_some());
    needed.find(|index| !measured.contains(index)).map(|index| inventory.describe(&Device::Gpu(index)))
}

/// Returns the line rate in MB/s that the node's test gives a run in loopback, which stores none of its own.
pub(super) fn loopback_line_rate(results: &ResultSet, table: &ResultTable) -> Option<f64> {
    table.subject.param(NIC)?;
    node_tests(results, table).find_map(|test| line_rate(test, LinkTest::Loopback, &devices_of(&table.subject)))
}

/// Returns the line rate in MB/s that a node's test gives the path of these devices.
pub(super) fn line_rate(test: &NodeTest, kind: LinkTest, devices: &[Device]) -> Option<f64> {
    let link = test.links.iter().find(|link| link.kind == kind && !link.all_at_once && link.devices == devices)?;
    link.line_rate.filter(|&rate| rate >= 1.0)
}
