//! The properties of a trial that a failure can depend on, and their wording in a finding ("only above 4,096 B").

use std::fmt;

use ferrybench_memory::{GPU_PAGE, Slots};
use ferrybench_results::text::grouped;

use super::trial::{Late, Layout, Read, Source, Streams, Trial};

/// A property that a trial either has or lacks. [`Condition::holds`] defines each one. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Above(usize),
    Below(usize),
    OddSize,
    From(usize),
    BothWays,
    Window,
    Layout(Layout),
    Unaligned,
    AcrossPages,
    Source(Source),
    Streams(Streams),
    Overwrite,
    RunningKernel,
    ReadAtOnce,
    Late(Late),
}

impl Condition {
    /// Returns the candidate conditions of `trial`, other than its size. Each comes with a copy of the trial that has
    /// been changed so as to test whether the failure needs that condition.
    pub(super) fn all_of(trial: Trial) -> Vec<(Self, Trial)> {
        let plain = Trial::plain(trial.size);
        let other_streams = if trial.streams == Streams::Blocking { Streams::NonBlocking } else { Streams::Blocking };
        let all = [
            (Self::Layout(trial.layout), Trial { layout: plain.layout, ..trial }),
            (Self::Window, Trial { window: 1, ..trial }),
            (Self::From(1), Trial { sender: Some(0), ..trial }),
            (Self::From(0), Trial { sender: Some(1), ..trial }),
            (
                Self::AcrossPages,
                Trial { starts: trial.starts.map(|start| Slots::USUAL_START + start % Slots::GUARD), ..trial },
            ),
            (Self::Unaligned, Trial { starts: trial.starts.map(|start| start - start % Slots::GUARD), ..trial }),
            (Self::Source(trial.source), Trial { source: plain.source, ..trial }),
            (Self::Streams(trial.streams), Trial { streams: other_streams, ..trial }),
            (Self::Overwrite, Trial { overwrite: false, ..trial }),
            (Self::RunningKernel, Trial { read: Read::AtOnce, ..trial }),
            (Self::ReadAtOnce, Trial { read: Read::Later, ..trial }),
            (Self::Late(trial.late), Trial { late: plain.late, ..trial }),
        ];
        all.into_iter().filter(|(condition, without)| condition.holds(&trial) && *without != trial).collect()
    }

    pub(super) fn holds(self, trial: &Trial) -> bool {
        match self {
            Self::Above(size) => trial.size > size,
            Self::Below(size) => trial.size < size,
            Self::OddSize => trial.size % 2 == 1,
            Self::From(rank) => trial.is_sent_by(rank),
            Self::BothWays => trial.sender.is_none(),
            Self::Window => trial.window > 1,
            Self::Layout(layout) => trial.layout == layout,
            Self::Unaligned => trial.starts.iter().any(|start| !start.is_multiple_of(Slots::GUARD)),
            Self::AcrossPages => trial.starts.iter().any(|start| start + trial.window * trial.size > GPU_PAGE),
            Self::Source(source) => trial.source == source,
            Self::Streams(streams) => trial.streams == streams && trial.source == Source::SlowKernel,
            Self::Overwrite => trial.overwrite,
            Self::RunningKernel => trial.read == Read::RunningKernel,
            Self::ReadAtOnce => trial.read != Read::Later,
            Self::Late(late) => trial.late == late,
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bytes = |size: usize| grouped(size as u64);
        let phrase = match *self {
            Self::Above(size) => &format!("above {} B", bytes(size)),
            // An odd bound is typically a protocol threshold plus one, so the threshold itself is printed.
            Self::Below(size) if size % 2 == 1 => &format!("up to {} B", bytes(size - 1)),
            Self::Below(size) => &format!("below {} B", bytes(size)),
            Self::OddSize => "at odd sizes",
            Self::From(rank) => &format!("from rank {rank}"),
            Self::BothWays => "in both directions at once",
            Self::Window => "in a window of several messages",
            Self::Layout(Layout::Apart) => "between buffers that stay",
            Self::Layout(Layout::SharedPage) => "where a source and a destination share a GPU page",
            Self::Layout(Layout::ManyAllocations) => "over many allocations",
            Self::Layout(Layout::Reallocated) => "after a reallocation",
            Self::Unaligned => "at unaligned offsets",
            Self::AcrossPages => "across a GPU page",
            Self::Source(Source::Ready) => "from a source that is ready",
            Self::Source(Source::PageableCopy) => "straight after a copy from pageable memory",
            Self::Source(Source::SlowKernel) => "when a slow kernel writes the source",
            Self::Streams(streams) => &format!("with {streams} streams"),
            Self::Overwrite => "when the source is overwritten at once",
            Self::RunningKernel => "when a running kernel reads it",
            Self::ReadAtOnce => "when it is read at once",
            Self::Late(Late::InStep) => "when the ranks are in step",
            Self::Late(Late::Send) => "when the send is posted late",
            Self::Late(Late::Receive) => "when the receive is posted late",
        };
        write!(out, "only {phrase}")
    }
}
