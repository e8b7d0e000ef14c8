//! The grid of a stress test. It has one cell for each combination of buffer pair, transport and `--vary` values.

use std::collections::BTreeMap;

use ferrybench_harness::Site;
use ferrybench_harness::hunt::Quarry;
use ferrybench_results::hunt::{Axis, MAX_AXES, MAX_CELLS};
use ferrybench_transport::FaultKind;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::arguments::{Arguments, BUFFERS, CellOptions, ENV, TRANSPORT};
use crate::mpi::Wish;
use crate::network_options::MPI_LIBRARY;
use crate::values;

const INJECT: &str = "inject";

pub(super) struct Grid {
    pub(super) axes: Vec<Axis>,
    /// The options that are the same in every cell, by long name.
    pub(super) options: BTreeMap<String, String>,
    /// The cells, ordered so that the last axis changes fastest.
    pub(super) cells: Vec<Setup>,
}

/// The settings of one cell by name: the common options, and its value on each axis. An empty value means unset.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup(pub(super) BTreeMap<String, String>);

impl Grid {
    /// Builds the grid and checks every cell. The error is a usage message.
    pub(super) fn of(arguments: &Arguments) -> Result<Self, String> {
        let files = arguments.each.network.files().map(|(name, path)| (name, Some(path.to_string_lossy().into())));
        let options = arguments.each.shared().chain(files);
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
            points.multi_cartesian_product().map(|point| Setup(options.clone().into_iter().chain(point).collect()));
        let cells = cells.collect_vec();
        for cell in &cells {
            let (_, quarry) = cell.read(false)?;
            quarry.check()?;
            if arguments.self_test && (quarry.window < 2 || quarry.sizes.is_some_and(|sizes| *sizes.end() < 64)) {
                return Err("--self-test needs messages of 64 B and a window of 2, to mix them up".into());
            }
        }
        Ok(Self { axes, options, cells })
    }
}

/// Returns the axes of the grid. The last one gives the columns of the printed grid: it is the last `--vary`, or the
/// buffer pair if there is none or in a self-test.
fn axes(arguments: &Arguments) -> Result<Vec<Axis>, String> {
    let is_varied = |name: &str| arguments.vary.iter().any(|axis| axis.name == name);
    let axis = |name: &str, named: Vec<String>, all: Vec<String>| match named.is_empty() {
        true => (!is_varied(name)).then(|| Axis { name: name.into(), values: all }),
        false => Some(Axis { name: name.into(), values: named.into_iter().unique().collect() }),
    };
    let pair =
        arguments.source.zip(arguments.destination).map(|(source, destination)| format!("{source} {destination}"));
    let buffers = axis(BUFFERS, pair.into_iter().collect(), ["D D", "D H", "H D", "H H"].map(Into::into).into());
    let transports = ferrybench_transport::own_names().take(if arguments.self_test { 1 } else { usize::MAX });
    let is_named = !arguments.transport.is_empty() || is_varied(TRANSPORT);
    let in_environment = (!is_named).then(values::transport_variable).transpose()?.flatten();
    let transports = in_environment.map_or_else(|| transports.map(Into::into).collect(), |name| vec![name]);
    let transports = axis(TRANSPORT, arguments.transport.clone(), transports);
    let varied = arguments.vary.iter().cloned();
    Ok(if arguments.self_test {
        let faults = FaultKind::iter().filter(|kind| kind.shows_as().is_some()).map(|kind| kind.to_string());
        let faults = Axis { name: INJECT.into(), values: [String::new()].into_iter().chain(faults).collect() };
        let (varied_buffers, others): (Vec<_>, Vec<_>) = varied.partition(|axis| axis.name == BUFFERS);
        transports.into_iter().chain(others).chain([faults]).chain(buffers).chain(varied_buffers).collect()
    } else if arguments.vary.is_empty() {
        transports.into_iter().chain(buffers).collect()
    } else {
        buffers.into_iter().chain(transports).chain(varied).collect()
    })
}

impl Setup {
    /// Parses the settings into a placement and a stress test configuration.
    pub(super) fn read(&self, self_test: bool) -> Result<(Site, Quarry), String> {
        let [buffers, transport] = [BUFFERS, TRANSPORT].map(|name| self.0.get(name).map_or("", String::as_str));
        if ferrybench_transport::names().all(|name| name != transport) {
            return Err(format!(
                "'{transport}' is no transport; they are {}",
                ferrybench_transport::names().join(", ")
            ));
        }
        let (source, destination) = buffers.split_once(' ').unwrap_or_default();
        let options = CellOptions::parse(self.options())?;
        Ok((
            options.site([values::location(source)?, values::location(destination)?], transport),
            options.quarry(transport, self_test),
        ))
    }

    /// Returns the options that are set, without the buffers, the transport and environment variables.
    pub(super) fn options(&self) -> impl Iterator<Item = (&String, &String)> {
        let is_option = |name: &str| ![BUFFERS, TRANSPORT].contains(&name) && !name.starts_with(ENV);
        self.0.iter().filter(move |(name, value)| is_option(name) && !value.is_empty())
    }

    /// Returns the environment variables that `--vary` controls. `None` means that a variable must be unset.
    pub(super) fn variables(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.iter().filter_map(|(name, value)| {
            Some((name.strip_prefix(ENV)?, Some(&**value).filter(|value| !value.is_empty())))
        })
    }

    /// Returns the settings that cannot change during the life of a process. Cells with equal keys can share processes.
    pub(super) fn for_life(&self) -> impl PartialEq {
        let mpi = self.mpi().map(|wish| wish.library);
        (self.read(false).ok().map(|(site, _)| site), self.variables().collect_vec(), mpi)
    }

    /// Returns how to initialize MPI, or `None` if the cell uses another transport.
    pub(super) fn mpi(&self) -> Option<Wish> {
        let (site, _) = self.read(false).ok().filter(|(_, quarry)| quarry.settings.is_mpi())?;
        Some(Wish {
            library: self.0.get(MPI_LIBRARY).filter(|path| !path.is_empty()).map(Into::into),
            site: Some(site),
        })
    }

    /// Returns the kind of mismatch that validation should report for the cell's injected fault, if it has one.
    pub(super) fn planted(&self) -> Option<String> {
        Some(self.read(true).ok()?.1.settings.fault?.kind.shows_as()?.to_string())
    }
}
