//! Parses the `#` lines of a table that ferrybench printed, to recover the settings, paths and status of the run.
//!
//! Users keep old logs, so the patterns here must keep matching the wording of earlier releases.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use itertools::Itertools;

use super::ceiling;
use crate::patterns::patterns;
use crate::printed::{TOUCH, UNPROVEN};
use crate::record::Ceiling;
use crate::table::{Fact, Facts, Status, Table};
use crate::text::{clean, clean_whole, of_ranks};

/// The maximum number of header lines that are parsed for one table. It allows two lines each for thousands of ranks.
const MAX_LINES: usize = 10_000;
const MAX_PATHS: usize = 200;

patterns! {
    RANK = concat!(
        r"^Rank [0-9]+: host (.*), (CPU [0-9]+ \([^)]*\)), ",
        r"(?:.* on GPU ([0-9]+) \((.*), ([0-9a-fA-F:.]+)(, under MPS)?\)|(.*))$"
    );
    ADAPTER = r"^Adapter of rank [0-9]+: (\S+)";
    METHOD = r"^(?:Window: ([0-9]+) messages, (each|all)[^.]*\. )?Checked: (every)?";
    ASKED = r"^Transport: (\S+?)(?:, ([0-9]+) B chunks over (\S+))?$";
    MPI = r"^MPI: (.*?), from ";
    CEILING = r"^Ceiling: ([0-9.]+) MB/s each way, of (.*)";
    PATH = r"^Path ([0-9]+->[0-9]+), (?:([0-9]+)(?: to ([0-9]+))? B|acknowledgement): (\S+)";
}

/// What the `#` lines of one ferrybench table have stated so far.
#[derive(Default)]
pub(super) struct Header {
    lines: usize,
    facts: Facts,
    /// The values of each per-rank fact, in the order of the lines.
    ranks: BTreeMap<Fact, Vec<String>>,
    /// The direction (0 from rank 0, 1 to rank 0), the size range in bytes and the transport of each `Path` line.
    paths: Vec<(usize, RangeInclusive<usize>, String)>,
    ceiling: Option<Ceiling>,
    status: Option<Status>,
    problems: Vec<String>,
    remarks: Vec<String>,
}

impl Header {
    /// Parses one line, given without its `#`. Unknown lines are ignored.
    pub(super) fn read(&mut self, line: &str) {
        self.lines += 1;
        if self.lines > MAX_LINES {
            return;
        }
        let line = clean_whole(line);
        if let Some(found) = RANK.captures(&line) {
            let facts = [Fact::Host, Fact::Binding, Fact::Gpus, Fact::Gpu, Fact::GpuAddress];
            let said =
                facts.into_iter().zip(found.iter().skip(1)).filter_map(|(fact, text)| Some((fact, text?.as_str())));
            let memory = found.get(7).map(|text| if text.as_str().contains("pinned") { "pinned" } else { "pageable" });
            let more = [memory.map(|memory| (Fact::HostMemory, memory)), found.get(6).map(|_| (Fact::Mps, "on"))];
            said.chain(more.into_iter().flatten())
                .for_each(|(fact, text)| self.ranks.entry(fact).or_default().push(text.into()));
        } else if let Some(found) = ADAPTER.captures(&line) {
            self.ranks.entry(Fact::Adapter).or_default().push(found[1].into());
        } else if let Some(tuning) = line.strip_prefix("Tuning: ") {
            self.facts.insert(Fact::Tuning, tuning.into());
        } else if line == TOUCH {
            self.facts.insert(Fact::Touch, "on".into());
        } else if let Some(found) = MPI.captures(&line) {
            self.facts.insert(Fact::Mpi, found[1].into());
        } else if let Some(variables) = line.strip_prefix("MPI variables: ") {
            self.facts.insert(Fact::MpiVariables, variables.into());
        } else if let Some(found) = CEILING.captures(&line) {
            self.ceiling = found[1].parse().ok().and_then(|mb_s| ceiling(&found[2], mb_s));
        } else if let Some(found) = METHOD.captures(&line) {
            let (window, all) = (found.get(1).map_or("1", |window| window.as_str()), found.get(3).is_some());
            let multiple = all || found.get(2).is_some_and(|word| word.as_str() == "each");
            self.facts.insert(Fact::Window, window.into());
            self.facts.insert(Fact::BufferNum, if multiple { "multiple" } else { "single" }.into());
            self.facts.insert(Fact::Checked, if all { "all" } else { "sample" }.into());
        } else if let Some(found) = ASKED.captures(&line) {
            let said = [Fact::Transport, Fact::Chunk, Fact::Link].into_iter().zip(found.iter().skip(1));
            self.facts.extend(said.filter_map(|(fact, text)| Some((fact, text?.as_str().into()))));
        } else if let Some(found) = PATH.captures(&line) {
            let size = |group| found.get(group).and_then(|size| size.as_str().parse().ok());
            let sizes = size(2).unwrap_or(0)..=size(3).or(size(2)).unwrap_or(usize::MAX);
            // As when a record is read, the paths of the first pair represent all pairs.
            let way = if found[1].starts_with("0->") { Some(0) } else { found[1].ends_with("->0").then_some(1) };
            self.paths.extend(way.filter(|_| self.paths.len() < MAX_PATHS).map(|way| (way, sizes, found[4].into())));
            self.remarks.extend(line.contains(UNPROVEN).then(|| format!("Note: {} [{UNPROVEN}]", &found[4])));
        } else {
            match line.split_once(": ") {
                Some(("Note" | "Warning", _)) => return self.remarks.push(clean(&line)),
                Some(("NOT A RESULT", _)) => self.status = Some(Status::NotAResult),
                Some(("INCOMPLETE", _)) => self.status = self.status.or(Some(Status::Incomplete)),
                Some(("FAILED", _)) => {}
                _ => return,
            }
            self.problems.push(clean(&line));
        }
    }

    /// Copies what the header stated into `table`, whose rows must already be in place. If nothing else gave a status,
    /// the table is complete when its last row has the largest size in the `Path` lines.
    pub(super) fn apply(self, table: &mut Table) {
        table.facts.extend(self.facts);
        for (fact, values) in self.ranks {
            let each_counts = matches!(fact, Fact::Binding | Fact::Gpus);
            table.facts.insert(fact, if each_counts { values.iter().join(" and ") } else { of_ranks(values) });
        }
        for point in &mut table.points {
            // ferrybench validates every row, and marks those that failed.
            point.passed.get_or_insert(true);
            for (way, _, transport) in self.paths.iter().filter(|(_, sizes, _)| sizes.contains(&point.size)) {
                point.detail.get_or_insert_default().paths[*way] = Some(transport.clone());
            }
        }
        let planned = self.paths.iter().filter(|(way, ..)| *way == 0).map(|(_, sizes, _)| *sizes.end()).max();
        if planned.is_some() {
            table.facts.entry(Fact::Transport).or_insert("auto".into());
        }
        let reached = table.points.last().map(|point| point.size);
        let by_rows = planned.map(|_| if reached == planned { Status::Complete } else { Status::Incomplete });
        table.status = self.status.or(table.status).or(by_rows);
        (table.ceiling, table.problems, table.remarks) = (self.ceiling, self.problems, self.remarks);
    }
}
