//! Whether the raw copies that a suite measures slowed together with a result, which tells hardware from software.

use serde::Serialize;

use crate::results::Results;
use crate::series::{self, Series, median};
use crate::table::Fact;

/// The raw copies of the base and of the new side.
pub(super) struct RawCopies<'a>([Vec<Series<'a>>; 2]);

/// How the raw copy changed at the sizes of a regression. Its fields are those of the JSON output.
#[derive(Clone, Copy, Serialize)]
pub(super) struct RawCopyChange {
    /// How many times slower it is, as the median over those sizes.
    pub(super) slowdown: f64,
    /// Whether that is at least half of the result's slowdown, on a logarithmic scale.
    pub(super) slowed_too: bool,
}

impl<'a> RawCopies<'a> {
    pub(super) fn of(base: Option<&'a Results>, new: &'a Results) -> Result<Self, String> {
        Ok(Self([series::pool(base.map_or(&[], |base| &base.floors))?, series::pool(&new.floors)?]))
    }

    /// None unless both sides have a raw copy for their series, at one of the sizes.
    pub(super) fn change(
        &self,
        sides: [&Series; 2],
        sizes: impl Iterator<Item = usize>,
        slowdown_of_result: f64,
    ) -> Option<RawCopyChange> {
        let [base, new] = [0, 1].map(|side| self.0[side].iter().find(|raw| is_raw_copy_of(raw, sides[side])));
        let (base, new) = (base?, new?);
        let slowdown = median(sizes.filter_map(|size| base.kind.slowdown(base.median(size)?, new.median(size)?)))?;
        Some(RawCopyChange { slowdown, slowed_too: slowdown >= slowdown_of_result.sqrt() })
    }
}

/// Whether a raw copy was measured with the benchmark, the buffers, the hardware and the window of a series.
pub(crate) fn is_raw_copy_of(raw: &Series, series: &Series) -> bool {
    const SHARED: [Fact; 7] =
        [Fact::Touch, Fact::Host, Fact::Cpu, Fact::Gpu, Fact::Gpus, Fact::Window, Fact::BufferNum];
    // A lone message has one slot, even where it is checked.
    let counts = |fact: &&Fact| **fact != Fact::BufferNum || !raw.kind.is_time();
    (raw.subject(), raw.is_result()) == (series.subject(), series.is_result())
        && SHARED.iter().filter(counts).all(|&fact| raw.fact(fact) == series.fact(fact))
}
