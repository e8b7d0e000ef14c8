//! Tables of MPI efficiency: the speed of the user's MPI as a fraction of the best native ferrybench transport.

use itertools::Itertools;

use crate::series::Series;
use crate::sheet::Sheet;
use crate::table::Fact;
use crate::text::{self, figure};

/// The facts that an MPI series and a native series must share to be compared.
const ALIKE: [Fact; 6] = [Fact::Host, Fact::Window, Fact::BufferNum, Fact::Checked, Fact::Touch, Fact::Pairs];
/// The efficiency above which a size is not reported as inefficient.
const NEAR: f64 = 0.9;
/// The maximum number of inefficient size ranges that are listed for one MPI series.
const MAX_BANDS: usize = 2;

/// The efficiency tables. They are empty unless there are comparable MPI and native results.
pub(crate) struct Headroom {
    /// For each MPI series, a table with a row for each message size.
    pub(crate) by_size: Vec<Sheet>,
    /// One table of the size ranges in which MPI is least efficient.
    pub(crate) bands: Option<Sheet>,
}

/// An MPI series and the native series that it can be compared with.
struct Rivalry<'a> {
    mpi: &'a Series<'a>,
    ours: Vec<&'a Series<'a>>,
}

/// The MPI result and the best native result at one message size.
#[derive(Clone, Copy)]
struct Gap<'a> {
    size: usize,
    mpi: f64,
    best: (f64, &'a Series<'a>),
    /// The speed of MPI as a fraction of the speed of the best native transport.
    share: f64,
}

impl Headroom {
    pub(crate) fn of(all: &[Series]) -> Self {
        let (of_mpi, ours): (Vec<_>, Vec<_>) = all
            .iter()
            .filter(|series| series.is_result())
            .partition(|series| series.fact(Fact::Transport) == Some("mpi"));
        let rivalries = of_mpi.into_iter().map(|mpi| {
            let is_alike = |other: &&Series| {
                other.subject() == mpi.subject() && ALIKE.iter().all(|&fact| other.fact(fact) == mpi.fact(fact))
            };
            Rivalry { mpi, ours: ours.iter().copied().filter(is_alike).filter(|series| !series.failed()).collect() }
        });
        let rivalries = rivalries.filter(|rivalry| !rivalry.gaps().is_empty()).collect_vec();
        let headings = ["buffers", "benchmark", "sizes", "MPI gets", "at worst"];
        let bands = Sheet::of("Where MPI leaves most unused", headings, rivalries.iter().flat_map(Rivalry::bands));
        let bands = bands.map(|bands| Sheet { footnotes: caveats(&rivalries), ..bands });
        Self { by_size: rivalries.iter().map(Rivalry::sheet).collect(), bands }
    }
}

impl<'a> Rivalry<'a> {
    fn best(&self, size: usize, wanted: impl Fn(&Series) -> bool) -> Option<(f64, &'a Series<'a>)> {
        let figures =
            self.ours.iter().filter(|series| wanted(series)).filter_map(|&series| Some((series.median(size)?, series)));
        let sign = if self.mpi.kind.is_time() { 1.0 } else { -1.0 };
        figures.min_by(|a, b| (sign * a.0).total_cmp(&(sign * b.0)))
    }

    fn gaps(&self) -> Vec<Gap<'a>> {
        let gap = |&size: &usize| {
            let (mpi, best) = (self.mpi.median(size)?, self.best(size, |_| true)?);
            Some(Gap { size, mpi, best, share: self.mpi.kind.slowdown(mpi, best.0)? })
        };
        self.mpi.rows.keys().filter_map(gap).collect()
    }

    fn sheet(&self) -> Sheet {
        let (kind, buffers) = self.mpi.subject();
        let others = [("plain ipc", Fact::Transport, "ipc"), ("pageable memory", Fact::HostMemory, "pageable")];
        let others =
            others.iter().filter(|&&(_, fact, value)| self.ours.iter().any(|series| series.fact(fact) == Some(value)));
        let rows = self.gaps().into_iter().map(|gap| {
            let beside = others.clone().map(|&(_, fact, value)| {
                let best = self.best(gap.size, |series| series.fact(fact) == Some(value));
                best.map_or("-".into(), |(value, _)| figure(kind, value))
            });
            let own =
                [text::size(gap.size), figure(kind, gap.mpi), figure(kind, gap.best.0), gap.path(), percent(gap.share)];
            own.into_iter().chain(beside).collect()
        });
        let headings =
            ["size", "MPI", "our best", "over", "MPI gets"].into_iter().chain(others.clone().map(|other| other.0));
        let variant = self.mpi.variant.strip_prefix("mpi").unwrap_or_default();
        Sheet {
            title: format!("MPI{variant} beside our best path: {kind} {buffers}"),
            headings: headings.map(Into::into).collect(),
            rows: rows.collect(),
            footnotes: Vec::new(),
        }
    }

    /// Returns table rows for the size ranges whose efficiency is closer to the lowest efficiency than to 100%, on a
    /// logarithmic scale.
    fn bands(&self) -> Vec<[String; 5]> {
        let ((kind, buffers), gaps) = (self.mpi.subject(), self.gaps());
        let worst = |gaps: &[Gap<'a>]| *gaps.iter().min_by(|a, b| a.share.total_cmp(&b.share)).expect("a size");
        let row = |sizes, share, gap: Gap| {
            let (size, mpi, best) = (text::size(gap.size), figure(kind, gap.mpi), figure(kind, gap.best.0));
            [
                buffers.into(),
                kind.to_string(),
                sizes,
                share,
                format!("{mpi} at {size}, where {} has {best}", gap.path()),
            ]
        };
        let lowest = worst(&gaps);
        if lowest.share >= NEAR {
            return vec![row("none".into(), format!("{} or more", percent(lowest.share)), lowest)];
        }
        let is_low = |gap: &Gap| gap.share <= lowest.share.sqrt().min(NEAR);
        let bands = gaps.chunk_by(|a, b| is_low(a) == is_low(b)).filter(|band| is_low(&band[0]));
        let bands = bands.k_smallest_by(MAX_BANDS, |a, b| worst(a).share.total_cmp(&worst(b).share));
        let rows = bands.sorted_by_key(|band| band[0].size).map(|band| {
            let highest = band.iter().map(|gap| gap.share).fold(0.0, f64::max);
            let shares = [worst(band).share, highest].map(percent).into_iter().dedup().join(" to ");
            row(text::sizes(band[0].size, band[band.len() - 1].size), shares, worst(band))
        });
        rows.collect()
    }
}

impl Gap<'_> {
    /// Returns the transport that gave the best native result.
    fn path(&self) -> String {
        self.best.1.path(self.size, 0).unwrap_or(self.best.1.variant.clone())
    }
}

fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.0995), 100.0 * share)
}

/// Returns footnotes on why part of the difference may not be the fault of the MPI library.
fn caveats(rivalries: &[Rivalry]) -> Vec<String> {
    let is_pinned = |series: &&Series| series.fact(Fact::HostMemory) == Some("pinned");
    let caveats = [
        (
            true,
            "our transports match no tags: they take messages in order from one peer, into buffers that were \
                registered beforehand. They show what the hardware can do, which an MPI cannot always reach.",
        ),
        (
            rivalries.iter().any(|rivalry| !is_pinned(&rivalry.mpi) && rivalry.ours.iter().any(is_pinned)),
            "MPI has pageable host memory, as in OSU, and our best path may have pinned, shared memory. \
             The column for pageable memory is like for like.",
        ),
        (
            rivalries.iter().any(|rivalry| rivalry.mpi.remarks_on("time-slicing")),
            "D D: the ranks share one GPU without MPS. An MPI that uses it from both waits for its time-slicing, which \
             our paths avoid by driving all copies from one rank. Use MPS or two GPUs before judging the MPI.",
        ),
    ];
    caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.into()).collect()
}
