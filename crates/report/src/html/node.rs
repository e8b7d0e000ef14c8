//! Prepares the result of `ferry suite --whole-node` for the HTML template.

use ferrybench_analysis::ResultSeries;
use ferrybench_record::node_test::NodeTest;
use ferrybench_record::text::format_size;
use itertools::Itertools;

use super::topology::Topology;
use crate::tables::node::{figures, finding_lines, inventory_line, not_tested_lines, pcie_link, port_state};
use crate::text_table::{Cell, TextTable};

pub(super) struct NodeView {
    pub(super) host: String,
    pub(super) inventory: String,
    pub(super) faults: Vec<String>,
    pub(super) warnings: Vec<String>,
    pub(super) not_tested: Vec<String>,
    /// The drawing, unless the node has no devices.
    pub(super) topology: Option<Topology>,
    pub(super) tables: Vec<TextTable>,
    pub(super) devices: Option<TextTable>,
}

impl NodeView {
    /// Prepares a test whose text is sanitized.
    pub(super) fn new(test: &NodeTest) -> Self {
        let (faults, warnings) = finding_lines(test).into_iter().partition::<Vec<_>, _>(|(_, is_fault)| *is_fault);
        let [faults, warnings] = [faults, warnings].map(|lines| lines.into_iter().map(|(line, _)| line).collect());
        Self {
            host: test.inventory.host.clone(),
            inventory: inventory_line(&test.inventory),
            faults,
            warnings,
            not_tested: not_tested_lines(test).collect(),
            topology: Topology::new(test),
            tables: figures::tables(test),
            devices: device_table(test),
        }
    }
}

fn device_table(test: &NodeTest) -> Option<TextTable> {
    let gpus = test.inventory.gpus.iter().enumerate();
    let gpus = gpus.map(|(index, gpu)| (format!("GPU {index}"), gpu.model.clone(), &gpu.pci, Some(gpu)));
    let ports = test.inventory.ports.iter().map(|port| (port.name.clone(), port_state(port), &port.pci, None));
    let rows = gpus.chain(ports).map(|(name, what, pci, gpu)| {
        let (serial, uuid) = (gpu.and_then(|gpu| gpu.serial.clone()), gpu.map(|gpu| gpu.uuid.clone()));
        [Some(name), Some(what), Some(pci.address.clone()), pcie_link(pci), serial, uuid]
            .map(|text| text.unwrap_or("-".into()))
    });
    TextTable::new("Devices", ["device", "model or state", "PCI address", "link", "serial", "UUID"], rows).nonempty()
}

/// Lists the runs behind the figures, which have too few sizes for a chart.
pub(super) fn runs_table(labeled: &[(String, &ResultSeries)]) -> Option<TextTable> {
    let rows = labeled.iter().filter(|(_, series)| !series.tables[0].is_further_metric).flat_map(|(label, series)| {
        series.rows.keys().map(move |&size| {
            let value = match series.median(size) {
                _ if series.failed_at(size) => Cell::failure("FAILED"),
                value => value.map_or("-".into(), |value| series.subject.metric.format(value).into()),
            };
            let case = [series.subject.to_string(), series.buffers.into(), label.clone(), format_size(size)];
            case.into_iter().map(Cell::from).chain([value]).collect_vec()
        })
    });
    TextTable::new("Runs of the whole-node test", ["benchmark", "buffers", "transport", "size", "median"], rows)
        .nonempty()
}
