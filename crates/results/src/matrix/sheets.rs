//! Formats a matrix as tables and sentences, for both the terminal and the HTML report.

use std::io::{self, Write};

use itertools::Itertools;

use super::{Cell, Figures, Matrix, Verdict};
use crate::benchmark::Benchmark;
use crate::printed::{comment, mpi_lines, rank_lines};
use crate::sheet::Sheet;
use crate::text::{self, clean, count, figure, shorten};

/// The maximum number of ranks for which a grid shows every pair's value as a number.
pub(crate) const WIDEST: usize = 16;
/// The maximum number of findings, and of pair classes, that are listed.
const MAX_FINDINGS: usize = 40;

impl Matrix {
    /// Writes the matrix for a terminal: the header, the grids if they fit, the baselines and the findings.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let disclaimer = self.not_a_result.iter().map(|why| format!("NOT A RESULT: {why}"));
        let lines = [format!("ferrybench Matrix v{}", self.version)].into_iter().chain(disclaimer).chain(self.facts());
        lines.map(|line| comment(&line)).try_for_each(|line| writeln!(out, "{line}"))?;
        let grids =
            self.subjects().into_iter().filter(|_| self.ranks.len() <= WIDEST).map(|subject| self.grid(subject));
        grids.chain(self.kinds_sheet()).try_for_each(|sheet| write!(out, "\n{sheet}"))?;
        writeln!(out)?;
        self.findings().iter().chain([&self.conclusion()]).try_for_each(|line| writeln!(out, "{line}"))
    }

    /// Returns the lines that describe the method, the placement of the ranks, and any notes and warnings.
    pub(crate) fn facts(&self) -> Vec<String> {
        let (latency, bw) = (text::size(self.latency_size), text::size(self.bw_size));
        let method = format!(
            "{} over {}, in {}. Medians: latency at {latency}, and bandwidth each way in windows of {} messages of {bw}",
            self.buffers,
            self.transport,
            count(self.rounds, "round"),
            self.window
        );
        let notes = self.notes.iter().map(|note| format!("Note: {note}"));
        let remarks = notes.chain(self.warnings.iter().map(|warning| format!("Warning: {warning}")));
        [method]
            .into_iter()
            .chain(rank_lines(&self.ranks))
            .chain(self.mpi.iter().flat_map(mpi_lines))
            .chain(remarks)
            .collect()
    }

    /// Returns one sentence for each slow or failed rank or link, with the most serious first.
    pub fn findings(&self) -> Vec<String> {
        let cut_off = self.cut_off();
        let with = |verdict| self.cells.iter().filter(move |cell| cell.verdict == verdict);
        let told =
            |word, cell: &Cell| format!("{word}: {}: {}", self.pair(cell), cell.reason.as_deref().unwrap_or_default());
        let lost = cut_off.iter().map(|&rank| {
            let reason =
                self.cells.iter().find(|cell| cell.ranks.contains(&rank)).and_then(|cell| cell.reason.as_deref());
            format!("FAILED RANK: rank {} fails with everybody: {}", self.rank(rank), reason.unwrap_or_default())
        });
        let failed = with(Verdict::Failed).filter(|cell| cell.ranks.iter().all(|rank| !cut_off.contains(rank)));
        let ranks = self.slow_ranks.iter().map(|slow| {
            let example = with(Verdict::Slow).find(|cell| cell.ranks.contains(&slow.rank));
            let example = example.map(|cell| format!(", as in {}", self.shortfall(cell))).unwrap_or_default();
            let (rank, partners) = (self.rank(slow.rank), count(slow.partners, "partner"));
            format!("SLOW RANK: rank {rank} is slow with {} of {partners}{example}", slow.slow_with)
        });
        let links = with(Verdict::Slow).filter(|cell| !self.is_explained(cell));
        let mut all = with(Verdict::WrongData)
            .map(|cell| told("WRONG DATA", cell))
            .chain(lost)
            .chain(ranks)
            .chain(failed.map(|cell| told("FAILED LINK", cell)))
            .chain(links.map(|cell| format!("SLOW LINK: {}: {}", self.pair(cell), self.shortfall(cell))));
        let mut shown = all.by_ref().take(MAX_FINDINGS).map(|finding| text::clean_whole(&finding)).collect_vec();
        shown.extend(
            Some(all.count()).filter(|&more| more > 0).map(|more| format!("And {more} more, which the record holds.")),
        );
        shown
    }

    pub(crate) fn conclusion(&self) -> String {
        let [slow, failed, wrong, unjudged] =
            [Verdict::Slow, Verdict::Failed, Verdict::WrongData, Verdict::Unjudged].map(|verdict| self.count(verdict));
        let (verified, all) = (self.cells.len() - failed - wrong, self.ranks.len() * (self.ranks.len() - 1) / 2);
        let (start, speed) = match (self.complete, unjudged) {
            (false, _) => {
                (format!("INCOMPLETE: {}. ", self.error.as_deref().unwrap_or("it was cut short")), "none judged".into())
            }
            (true, 0) => (String::new(), format!("{slow} slow")),
            (true, _) => (String::new(), format!("{slow} slow, {unjudged} with no other of their kind")),
        };
        text::clean_whole(&format!(
            "{start}Pairs: {verified} of {all} measured and verified, {speed}; {failed} failed, {wrong} with wrong data"
        ))
    }

    pub(crate) fn kinds_sheet(&self) -> Option<Sheet> {
        let rows = self.kinds.iter().take(MAX_FINDINGS).map(|usual| {
            let (latency, bw) = (figure(Benchmark::Latency, usual.latency_us), figure(Benchmark::Bw, usual.bw_mb_s));
            let of_kind =
                self.cells.iter().filter_map(|cell| cell.figures.as_ref()).filter(|figures| figures.kind == usual.kind);
            let paths = of_kind.counts_by(|figures| &figures.paths).into_iter().sorted().collect_vec();
            let named = paths.iter().map(|(names, pairs)| {
                let names = names.iter().dedup().join(" and ");
                if paths.len() > 1 { format!("{names} ({pairs})") } else { names }
            });
            [clean(&usual.kind), usual.pairs.to_string(), latency, bw, clean(&named.collect_vec().join(", "))]
        });
        Sheet::of("What is usual", ["kind of pair", "pairs", "latency", "bandwidth", "paths"], rows)
    }

    /// Returns the title of a grid, such as `Latency at 8 B, in µs`.
    pub(crate) fn caption(&self, (kind, size): (Benchmark, usize)) -> String {
        let unit = if kind.is_time() { "µs" } else { "GB/s, from the row to the column" };
        format!("{} at {}, in {unit}", kind.title(), text::size(size))
    }

    /// Formats a value in the unit that the grid's title names: microseconds or GB/s.
    pub(crate) fn number(kind: Benchmark, value: f64) -> String {
        text::number(if kind.is_time() { value } else { value / 1e3 })
    }

    fn grid(&self, (kind, size): (Benchmark, usize)) -> Sheet {
        let ranks = 0..self.ranks.len();
        let mut rows =
            ranks.clone().map(|rank| [vec![rank.to_string()], vec!["-".into(); ranks.len()]].concat()).collect_vec();
        for (cell, way) in self.cells.iter().cartesian_product([0, 1]) {
            rows[cell.ranks[way]][1 + cell.ranks[1 - way]] = cell.figures.as_ref().map_or("FAILED".into(), |figures| {
                let value = figures.of(kind, way);
                Self::number(kind, value) + if self.is_slow(figures, kind, value) { "*" } else { "" }
            });
        }
        let is_marked = rows.iter().flatten().any(|cell| cell.ends_with('*'));
        Sheet {
            title: self.caption((kind, size)),
            headings: ["rank".into()].into_iter().chain(ranks.map(|rank| rank.to_string())).collect(),
            rows,
            footnotes: is_marked.then(|| "* is slow for its kind of pair.".into()).into_iter().collect(),
        }
    }

    /// Returns a rank with its location, such as `3 (node7, GPU 1)`.
    fn rank(&self, number: usize) -> String {
        let rank = &self.ranks[number];
        format!(
            "{number} ({}{})",
            shorten(&rank.host, text::LONGEST),
            rank.gpu.as_ref().map(|gpu| format!(", GPU {}", gpu.index)).unwrap_or_default()
        )
    }

    fn pair(&self, cell: &Cell) -> String {
        format!("ranks {} and {}", self.rank(cell.ranks[0]), self.rank(cell.ranks[1]))
    }

    /// Describes each value of a pair that is slow, next to the baseline of the pair's class.
    fn shortfall(&self, cell: &Cell) -> String {
        let Some((figures, usual)) = cell.figures.as_ref().and_then(|figures| Some((figures, self.usual(figures)?)))
        else {
            return String::new();
        };
        let Figures { paths, .. } = figures;
        let each = [
            (Benchmark::Latency, 0, usual.latency_us),
            (Benchmark::Bw, 0, usual.bw_mb_s),
            (Benchmark::Bw, 1, usual.bw_mb_s),
        ];
        let slow = each.into_iter().filter(|&(kind, way, _)| self.is_slow(figures, kind, figures.of(kind, way)));
        slow.map(|(kind, way, usual)| {
            let (found, usual, path) =
                (figure(kind, figures.of(kind, way)), figure(kind, usual), &paths[usize::from(!kind.is_time())]);
            format!("{found} from {} to {} over {path}, where {usual} is usual", cell.ranks[way], cell.ranks[1 - way])
        })
        .join("; ")
    }
}
