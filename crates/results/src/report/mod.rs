//! Plots: a page of all results, or one chart.

mod axis;
mod chart;
mod draw;
mod floors;
mod hunts;
mod matrices;
mod page;
mod style;

use std::io::{self, Write};

use itertools::Itertools;

use self::chart::{Chart, Curve};
use crate::compare::matching;
use crate::expect::Check;
use crate::hunt::Hunt;
use crate::series::{self, Series};
use crate::table::{Fact, Kind, Results};
use crate::text::{clean, list};
use crate::{buffers, sheet::Sheet};

const MAX_CURVES: usize = 500;
const MAX_POINTS: usize = 50_000;
const MAX_HUNTS: usize = 100;
const MAX_MATRICES: usize = 20;

/// Results to show, from one or more inputs.
pub struct Report<'a> {
    inputs: Vec<Input<'a>>,
    baseline: Option<Input<'a>>,
    expectations: Option<Sheet>,
    /// Whether several inputs have the same benchmark and buffers, so that only their names tell them apart.
    overlaid: bool,
}

/// A file or a folder. Its repeats are pooled, and those of other inputs are drawn beside them.
struct Input<'a> {
    name: String,
    results: &'a Results,
    series: Vec<Series<'a>>,
    floors: Vec<Series<'a>>,
}

/// A series with its label, and the baseline's that it is held against.
struct Partners<'a> {
    label: String,
    base: &'a Series<'a>,
    new: &'a Series<'a>,
}

/// Which results one chart shows: a benchmark, and perhaps a pair of buffers or a transport.
#[derive(Clone)]
pub struct Choice {
    kind: Kind,
    buffers: Option<String>,
    transport: Option<String>,
}

/// One chart, with its title and legend.
pub struct Picture {
    chart: Chart,
    subtitle: String,
    /// What the inputs hold that it does not show.
    pub left_out: Option<String>,
}

impl<'a> Report<'a> {
    /// Takes each input with its name.
    pub fn new(inputs: &[(&str, &'a Results)], baseline: Option<&'a Results>) -> Result<Self, String> {
        // With no curves to stand beside, the floors are the curves.
        let only_floors = inputs.iter().all(|(_, results)| results.tables.is_empty());
        let input = |name: &str, results: &'a Results| {
            let (series, floors) = (series::pool(&results.tables)?, series::pool(&results.floors)?);
            let (series, floors) = if only_floors && series.is_empty() { (floors, series) } else { (series, floors) };
            Ok::<_, String>(Input { name: clean(name), results, series, floors })
        };
        let inputs: Vec<_> = inputs.iter().map(|(name, results)| input(name, results)).try_collect()?;
        let baseline = baseline.map(|results| input("baseline", results)).transpose()?;
        let all = || inputs.iter().chain(&baseline).flat_map(|input| input.series.iter().chain(&input.floors));
        if all().count() > MAX_CURVES || all().map(|series| series.rows.len()).sum::<usize>() > MAX_POINTS {
            return Err(format!(
                "more than a report's limit of {MAX_CURVES} curves or {MAX_POINTS} points; \
                 repeats make one curve if they are in one file or folder, and their buffers are known"
            ));
        }
        if inputs.iter().map(|input| input.results.hunts.len()).sum::<usize>() > MAX_HUNTS {
            return Err(format!("more than a report's limit of {MAX_HUNTS} hunts"));
        }
        if inputs.iter().map(|input| input.results.matrices.len()).sum::<usize>() > MAX_MATRICES {
            return Err(format!("more than a report's limit of {MAX_MATRICES} matrices"));
        }
        let sides = [inputs.iter().collect_vec(), baseline.iter().collect()];
        if baseline.is_some() && sides.iter().any(|side| side.iter().all(|input| input.series.is_empty())) {
            return Err(
                "--baseline compares curves, and a hunt for corruption has none, nor have floors or a matrix".into()
            );
        }
        let overlaid = !inputs.iter().flat_map(|input| input.series.iter().map(Series::subject).dedup()).all_unique();
        let report = Self { inputs, baseline, expectations: None, overlaid };
        if let Some(baseline) = &report.baseline {
            matching::refuse_unknown(&baseline.series)?;
            let shares_a_size = |pair: &Partners| pair.new.rows.keys().any(|size| pair.base.rows.contains_key(size));
            if !report.partners().iter().any(shares_a_size) {
                return Err(matching::mismatch(&baseline.series, &report.inputs[0].series));
            }
        }
        Ok(report)
    }

    /// Writes the page of one input, with a table of the limits that it was held against.
    pub fn write_checked(name: &str, results: &'a Results, checks: &[Check], out: &mut dyn Write) -> io::Result<()> {
        let report = Self::new(&[(name, results)], None).map_err(io::Error::other)?;
        Self { expectations: crate::expect::sheet(checks), ..report }.write_html(out)
    }

    /// The chosen results, or as many of the first benchmark's as fit. With a baseline it shows their ratio to it.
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
        // The floors of several pairs of buffers could not be told apart.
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

    /// Every series, with what tells it from others of its benchmark and buffers.
    fn labelled(&self) -> impl Iterator<Item = (String, &Series<'a>)> {
        self.inputs.iter().flat_map(|input| input.series.iter().map(|series| (self.label(input, series), series)))
    }

    fn label(&self, input: &Input, series: &Series) -> String {
        match series.variant.as_str() {
            "" => input.name.clone(),
            variant if self.overlaid => format!("{}: {variant}", input.name),
            variant => variant.into(),
        }
    }

    fn curves(&self, wanted: impl Fn(&Series) -> bool) -> Vec<Curve> {
        let series = self.labelled().filter(|(_, series)| wanted(series) && !series.rows.is_empty());
        series.map(|(label, series)| Curve::of(label, series)).collect()
    }

    /// Each series that the baseline has a partner for.
    fn partners(&self) -> Vec<Partners<'_>> {
        let base = self.baseline.as_ref().map_or(&[][..], |baseline| &baseline.series);
        let pairs = self.inputs.iter().flat_map(|input| {
            matching::pairings(base, &input.series).into_iter().map(move |pairing| (input, pairing.sides))
        });
        pairs
            .filter_map(|(input, [base, new])| {
                Some(Partners { label: self.label(input, new?), base: base?, new: new? })
            })
            .collect()
    }
}

fn ratios(partners: &[Partners], wanted: impl Fn(&Series) -> bool) -> Vec<Curve> {
    let partners = partners.iter().filter(|pair| wanted(pair.new));
    let curves = partners.map(|pair| Curve::ratio(pair.label.clone(), pair.base, pair.new));
    curves.filter(|curve| !curve.points.is_empty()).collect()
}

impl Choice {
    /// Reads words such as `bw`, `bw D H` or `latency auto`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut words =
            text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty()).collect_vec();
        let wrong = || {
            "expected a benchmark, and perhaps buffers or a transport, as in \"bw D H\" or \"latency auto\"".to_owned()
        };
        let kind = words
            .extract_if(.., |word| word.parse::<Kind>().is_ok())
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
