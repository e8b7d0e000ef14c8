//! `ferry explain`: finds anomalies in latency and bandwidth curves, and prints their likely causes.

use ferrybench_analysis::explain::{CurveVerdict, Explanation};
use ferrybench_record::text::count_noun;
use itertools::Itertools;

use super::inputs::InputFiles;
use crate::output::stdout;
use crate::shutdown::failure::{Exit, Failure};

pub(super) fn run(files: &InputFiles) -> Result<(), Failure> {
    let inputs = files.read()?;
    let curves: Vec<_> =
        inputs.iter().map(Explanation::analyze_all).flatten_ok().try_collect().map_err(Failure::usage)?;
    let tally = curves.iter().counts_by(|curve| curve.verdict);
    let [healthy, found, short, unfit] =
        [CurveVerdict::Healthy, CurveVerdict::Anomalous, CurveVerdict::TooFewSizes, CurveVerdict::Unusable]
            .map(|verdict| tally.get(&verdict).copied().unwrap_or(0));
    let in_shape_only = curves.iter().filter(|curve| curve.is_healthy_in_shape_only()).count();
    let caveat = match in_shape_only {
        0 => String::new(),
        _ => format!(
            "; the bandwidth of {} was not compared with a line rate",
            count_noun(in_shape_only, "healthy curve")
        ),
    };
    stdout::print(|out| {
        curves.iter().try_for_each(|curve| writeln!(out, "{}\n", curve.lines().join("\n")))?;
        writeln!(out, "Curves: {healthy} healthy, {found} with findings, {} not judged{caveat}", short + unfit)
    })?;
    match (found, healthy) {
        (0, 0) => Err(Failure::usage("no curve could be judged")),
        (0, _) => Ok(()),
        _ => Err(Failure::new(
            Exit::CheckFailed,
            format!("found problems in {found} of {}", count_noun(curves.len(), "curve")),
        )),
    }
}
