//! Selects the curves for a standalone chart, which `ferry report` writes as an SVG or PNG file.

use itertools::Itertools;

use super::chart::Chart;
use super::{Report, ratios, style};
use crate::benchmark::Benchmark;
use crate::buffers;
use crate::hunt::Hunt;
use crate::series::Series;
use crate::table::Fact;
use crate::text::list;

/// The value of `--chart`: a benchmark, and optionally a buffer pair and a transport.
#[derive(Clone)]
pub struct Choice {
    kind: Benchmark,
    buffers: Option<String>,
    transport: Option<String>,
}

/// A chart that is written to a file of its own, with a title and a legend.
pub struct Picture {
    pub(super) chart: Chart,
    pub(super) subtitle: String,
    /// A message for the user about results in the inputs that the chart does not show.
    pub left_out: Option<String>,
}

impl Report<'_> {
    /// Builds the chart of the selected results. Without a selection, it takes the first benchmark, or benchmark and
    /// buffer pair, whose curves fit in one chart. With a baseline, the chart shows ratios to the baseline.
    pub fn picture(&self, choice: Option<&Choice>) -> Result<Picture, String> {
        if self.labelled().next().is_none() {
            return Err("a hunt for corruption has nothing to draw, and a matrix no curve; write a page (.html)".into());
        }
        let partners = self.partners();
        let curves = |choice: &Choice| match self.baseline {
            Some(_) => ratios(&partners, |series| choice.takes(series)),
            None => self.curves(|series| choice.takes(series)),
        };
        let everything = || self.labelled().map(|(_, series)| format!("{} {}", series.kind, series.buffers));
        let usual = self.labelled().map(|(_, series)| series.subject()).sorted().dedup().flat_map(|(kind, buffers)| {
            [None, Some(buffers.into())].map(|buffers| Choice { kind, buffers, transport: None })
        });
        let choices = choice.map_or(usual.collect_vec(), |choice| vec![choice.clone()]);
        let mut candidates = choices.iter().map(|choice| (choice, curves(choice)));
        let Some((chosen, mut curves)) = candidates.find(|(_, curves)| (1..=style::COUNT).contains(&curves.len()))
        else {
            return Err(match choices.iter().map(|choice| curves(choice).len()).max() {
                Some(0) | None => {
                    format!("--chart matches nothing to draw; the results are {}", list(everything(), 12))
                }
                Some(_) => {
                    format!("one chart holds up to {} curves; narrow it with --chart, or write a page", style::COUNT)
                }
            });
        };

        let (shown, hidden): (Vec<_>, Vec<_>) =
            self.labelled().map(|(_, series)| series).partition(|series| chosen.takes(series));
        let buffers = shown.iter().map(|series| series.buffers).all_equal_value().ok();
        curves.iter_mut().enumerate().for_each(|(index, curve)| curve.style = index);
        // Raw copies are drawn only for a single buffer pair, because they all have the same line style.
        curves.extend(buffers.filter(|_| self.baseline.is_none()).into_iter().flat_map(|_| self.floors_of(&shown)));
        curves
            .iter_mut()
            .filter(|_| buffers.is_none())
            .for_each(|curve| curve.label = format!("{} {}", curve.buffers, curve.label));
        let facts = [Fact::Gpu, Fact::Cpu, Fact::Program]
            .map(|fact| list(shown.iter().flat_map(|series| &series.tables).filter_map(|table| table.fact(fact)), 2));
        let left_out = (choice.is_none() && !hidden.is_empty()).then(|| {
            format!(
                "the chart leaves out {}; --chart picks another",
                list(hidden.iter().map(|series| series.name()), 4)
            )
        });
        let hunts = self.inputs.iter().filter(|input| !input.results.hunts.is_empty()).map(|input| {
            let outcome = if input.results.hunts.iter().any(Hunt::has_failed) { " that FAILED" } else { "" };
            format!("{} holds a hunt for corruption{outcome}, which only a page (.html) shows", input.name)
        });
        let matrices = self.inputs.iter().filter(|input| !input.results.matrices.is_empty());
        let matrices = matrices.map(|input| format!("{} holds a matrix, which only a page (.html) shows", input.name));
        let left_out =
            left_out.into_iter().chain(hunts).chain(matrices).reduce(|first, second| format!("{first}; {second}"));
        let chart = Chart::new(chosen.kind, buffers, self.baseline.is_some(), curves);
        Ok(Picture { chart, subtitle: facts.iter().filter(|fact| !fact.is_empty()).join(" · "), left_out })
    }
}

impl Choice {
    /// Parses a selection such as `bw`, `bw D H` or `latency auto`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut words =
            text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty()).collect_vec();
        let wrong = || {
            "expected a benchmark, and perhaps buffers or a transport, as in \"bw D H\" or \"latency auto\"".to_owned()
        };
        let kind = words
            .extract_if(.., |word| word.parse::<Benchmark>().is_ok())
            .exactly_one()
            .ok()
            .and_then(|word| word.parse().ok());
        let places = words.extract_if(.., |word| buffers::is_place(word) || buffers::pair(word).is_some()).join(" ");
        let buffers = (!places.is_empty()).then(|| buffers::pair(&places).ok_or_else(wrong)).transpose()?;
        let transport = words.into_iter().at_most_one().map_err(|_| wrong())?.map(str::to_lowercase);
        Ok(Self { kind: kind.ok_or_else(wrong)?, buffers, transport })
    }

    fn takes(&self, series: &Series) -> bool {
        series.kind == self.kind
            && self.buffers.iter().all(|buffers| buffers == series.buffers)
            && self.transport.iter().all(|transport| series.fact(Fact::Transport) == Some(transport))
    }
}
