//! The grid of a stress test. It has one cell for each combination of buffer pair, transport and `--vary` values.

use std::collections::BTreeMap;

use ferrybench_harness::PlacementSpec;
use ferrybench_harness::stress::StressConfig;
use ferrybench_record::stress::{MAX_AXES, MAX_CELLS, StressAxis};
use ferrybench_transport::FaultKind;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::arguments::{BUFFERS, CellArgs, ENV_PREFIX, TRANSPORT, VerifyArgs};
use crate::cli::{MPI_LIBRARY, values};
use crate::run::mpi::MpiConfig;

const INJECT: &str = "inject";

pub(super) struct Grid {
    pub(super) axes: Vec<StressAxis>,
    /// The options that are the same in every cell, by long name.
    pub(super) options: BTreeMap<String, String>,
    /// The cells, ordered so that the last axis changes fastest.
    pub(super) cells: Vec<CellSpec>,
}

/// The settings of one cell by name: the common options, and its value on each axis. An empty value means unset.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CellSpec(pub(super) BTreeMap<String, String>);

impl Grid {
    /// Builds the grid and checks every cell. The error is a usage message.
    pub(super) fn new(arguments: &VerifyArgs) -> Result<Self, String> {
        let files =
            arguments.cell.network.file_options().map(|(name, path)| (name, Some(path.to_string_lossy().into())));
        let options = arguments.cell.shared_options().chain(files);
        let options: BTreeMap<_, _> = options.filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        let axes = axes(arguments)?;
        if let Some(name) = axes.iter().map(|axis| &axis.name).chain(options.keys()).duplicates().next() {
            return Err(format!("{name} is given twice; name all of its values in one --vary"));
        }
        let count = axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.values.len()));
        if count > MAX_CELLS || axes.len() > MAX_AXES {
            return Err(format!(
                "a grid has at most {MAX_CELLS} cells and {MAX_AXES} settings; vary less, or name the buffers"
            ));
        }
        let points = axes.iter().map(|axis| axis.values.iter().map(|value| (axis.name.clone(), value.clone())));
        let cells =
            points.multi_cartesian_product().map(|point| CellSpec(options.clone().into_iter().chain(point).collect()));
        let cells = cells.collect_vec();
        for cell in &cells {
            let (_, config) = cell.parse(false)?;
            config.check_replay_fits()?;
            if arguments.self_test && (config.window < 2 || config.sizes.is_some_and(|sizes| *sizes.end() < 64)) {
                return Err("--self-test needs messages of 64 B and a window of 2, to mix them up".into());
            }
        }
        Ok(Self { axes, options, cells })
    }
}

/// Returns the axes of the grid. The last one gives the columns of the printed grid: it is the last `--vary`, or the
/// buffer pair if there is none or in a self-test.
fn axes(arguments: &VerifyArgs) -> Result<Vec<StressAxis>, String> {
    let is_varied = |name: &str| arguments.vary.iter().any(|axis| axis.name == name);
    let axis = |name: &str, named: Vec<String>, all: Vec<String>| match named.is_empty() {
        true => (!is_varied(name)).then(|| StressAxis { name: name.into(), values: all }),
        false => Some(StressAxis { name: name.into(), values: named.into_iter().unique().collect() }),
    };
    let pair =
        arguments.source.zip(arguments.destination).map(|(source, destination)| format!("{source} {destination}"));
    let buffers = axis(BUFFERS, pair.into_iter().collect(), ["D D", "D H", "H D", "H H"].map(Into::into).into());
    let transports = ferrybench_transport::builtin_names().take(if arguments.self_test { 1 } else { usize::MAX });
    let is_named = !arguments.transport.is_empty() || is_varied(TRANSPORT);
    let in_environment = (!is_named).then(values::transport_from_env).transpose()?.flatten();
    let transports = in_environment.map_or_else(|| transports.map(Into::into).collect(), |name| vec![name]);
    let transports = axis(TRANSPORT, arguments.transport.clone(), transports);
    let varied = arguments.vary.iter().cloned();
    Ok(if arguments.self_test {
        let faults = FaultKind::iter().filter(|kind| kind.expected_diagnosis().is_some()).map(|kind| kind.to_string());
        let faults = StressAxis { name: INJECT.into(), values: [String::new()].into_iter().chain(faults).collect() };
        let (varied_buffers, others): (Vec<_>, Vec<_>) = varied.partition(|axis| axis.name == BUFFERS);
        transports.into_iter().chain(others).chain([faults]).chain(buffers).chain(varied_buffers).collect()
    } else if arguments.vary.is_empty() {
        transports.into_iter().chain(buffers).collect()
    } else {
        buffers.into_iter().chain(transports).chain(varied).collect()
    })
}

impl CellSpec {
    /// Parses the settings into a placement and a stress test configuration.
    pub(super) fn parse(&self, self_test: bool) -> Result<(PlacementSpec, StressConfig), String> {
        let [buffers, transport] = [BUFFERS, TRANSPORT].map(|name| self.0.get(name).map_or("", String::as_str));
        if ferrybench_transport::names().all(|name| name != transport) {
            return Err(format!(
                "'{transport}' is no transport; they are {}",
                ferrybench_transport::names().join(", ")
            ));
        }
        let (source, destination) = buffers.split_once(' ').unwrap_or_default();
        let options = CellArgs::parse(self.options())?;
        Ok((
            options.placement_spec([values::location(source)?, values::location(destination)?], transport),
            options.stress_config(transport, self_test),
        ))
    }

    /// Returns the options that are set, without the buffers, the transport and environment variables.
    pub(super) fn options(&self) -> impl Iterator<Item = (&String, &String)> {
        let is_option = |name: &str| ![BUFFERS, TRANSPORT].contains(&name) && !name.starts_with(ENV_PREFIX);
        self.0.iter().filter(move |(name, value)| is_option(name) && !value.is_empty())
    }

    /// Returns the environment variables that `--vary` controls. `None` means that a variable must be unset.
    pub(super) fn variables(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(ENV_PREFIX)?, Some(&**value).filter(|value| !value.is_empty())))
        })
    }

    /// Returns the settings that cannot change during the life of a process. Cells with equal keys can share processes.
    pub(super) fn process_key(&self) -> impl PartialEq {
        let mpi = self.mpi_config().map(|mpi_config| mpi_config.library);
        (self.parse(false).ok().map(|(placement, _)| placement), self.variables().collect_vec(), mpi)
    }

    /// Returns how to initialize MPI, or `None` if the cell uses another transport.
    pub(super) fn mpi_config(&self) -> Option<MpiConfig> {
        let (placement, _) = self.parse(false).ok().filter(|(_, config)| config.settings.is_mpi())?;
        Some(MpiConfig {
            library: self.0.get(MPI_LIBRARY).filter(|path| !path.is_empty()).map(Into::into),
            placement: Some(placement),
        })
    }

    /// Returns the kind of mismatch that validation should report for the cell's injected fault, if it has one.
    pub(super) fn expected_mismatch(&self) -> Option<String> {
        Some(self.parse(true).ok()?.1.settings.fault?.kind.expected_diagnosis()?.to_string())
    }
}
