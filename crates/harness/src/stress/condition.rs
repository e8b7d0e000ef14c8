//! The properties of a trial (one checked exchange) that a failure can depend on, and their wording in the report, such
//! as "only above 4,096 B".

use std::fmt;

use ferrybench_memory::{GPU_PAGE, Slots};
use ferrybench_record::text::format_thousands;

use super::trial::{BufferLayout, LatePost, ReadTiming, SourceWrite, StreamKind, Trial};

/// A property that a trial either has or lacks. [`Condition::holds`] defines each one. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Above(usize),
    Below(usize),
    OddSize,
    SentBy(usize),
    Bidirectional,
    Window,
    Layout(BufferLayout),
    Unaligned,
    AcrossPages,
    Source(SourceWrite),
    StreamKind(StreamKind),
    Overwrite,
    RunningKernel,
    ImmediateRead,
    LatePost(LatePost),
}

impl Condition {
    /// Returns the candidate conditions of `trial`, other than its size. Each comes with a copy of the trial from which
    /// that condition has been removed. If the copy passes, the failure needs the condition.
    pub(super) fn candidates(trial: Trial) -> Vec<(Self, Trial)> {
        let baseline = Trial::simplest(trial.size);
        let other_streams =
            if trial.streams == StreamKind::Blocking { StreamKind::NonBlocking } else { StreamKind::Blocking };
        let with_starts = |moved: fn(_) -> _| Trial { start_offsets: trial.start_offsets.map(moved), ..trial };
        let all = [
            (Self::Layout(trial.layout), Trial { layout: baseline.layout, ..trial }),
            (Self::Window, Trial { window: 1, ..trial }),
            (Self::SentBy(1), Trial { sender: Some(0), ..trial }),
            (Self::SentBy(0), Trial { sender: Some(1), ..trial }),
            (Self::AcrossPages, with_starts(|start| Slots::DEFAULT_START + start % Slots::GUARD)),
            (Self::Unaligned, with_starts(|start| start - start % Slots::GUARD)),
            (Self::Source(trial.source), Trial { source: baseline.source, ..trial }),
            (Self::StreamKind(trial.streams), Trial { streams: other_streams, ..trial }),
            (Self::Overwrite, Trial { overwrite: false, ..trial }),
            (Self::RunningKernel, Trial { read: ReadTiming::Immediate, ..trial }),
            (Self::ImmediateRead, Trial { read: ReadTiming::Later, ..trial }),
            (Self::LatePost(trial.late), Trial { late: baseline.late, ..trial }),
        ];
        all.into_iter().filter(|(condition, without)| condition.holds(&trial) && *without != trial).collect()
    }

    pub(super) fn holds(self, trial: &Trial) -> bool {
        match self {
            Self::Above(size) => trial.size > size,
            Self::Below(size) => trial.size < size,
            Self::OddSize => trial.size % 2 == 1,
            Self::SentBy(rank) => trial.is_sent_by(rank),
            Self::Bidirectional => trial.sender.is_none(),
            Self::Window => trial.window > 1,
            Self::Layout(layout) => trial.layout == layout,
            Self::Unaligned => trial.start_offsets.iter().any(|start| !start.is_multiple_of(Slots::GUARD)),
            Self::AcrossPages => trial.start_offsets.iter().any(|start| start + trial.window * trial.size > GPU_PAGE),
            Self::Source(source) => trial.source == source,
            Self::StreamKind(streams) => trial.streams == streams && trial.source == SourceWrite::SlowKernel,
            Self::Overwrite => trial.overwrite,
            Self::RunningKernel => trial.read == ReadTiming::RunningKernel,
            Self::ImmediateRead => trial.read != ReadTiming::Later,
            Self::LatePost(late) => trial.late == late,
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let bytes = |size: usize| format_thousands(size as u64);
        let phrase = match *self {
            Self::Above(size) => &format!("above {} B", bytes(size)),
            // An odd bound is typically a protocol threshold plus one. "Up to 4,096 B" shows that threshold, whereas
            // "below 4,097 B" would not.
            Self::Below(size) if size % 2 == 1 => &format!("up to {} B", bytes(size - 1)),
            Self::Below(size) => &format!("below {} B", bytes(size)),
            Self::OddSize => "at odd sizes",
            Self::SentBy(rank) => &format!("from rank {rank}"),
            Self::Bidirectional => "in both directions at once",
            Self::Window => "in a window of several messages",
            Self::Layout(BufferLayout::Separate) => "between buffers that are not reallocated",
            Self::Layout(BufferLayout::SharedPage) => "where a source and a destination share a GPU page",
            Self::Layout(BufferLayout::ManyAllocations) => "over many allocations",
            Self::Layout(BufferLayout::Reallocated) => "after a reallocation",
            Self::Unaligned => "at unaligned offsets",
            Self::AcrossPages => "across a GPU page",
            Self::Source(SourceWrite::Ready) => "from a source that is ready",
            Self::Source(SourceWrite::PageableCopy) => "immediately after a copy from pageable memory",
            Self::Source(SourceWrite::SlowKernel) => "when a slow kernel writes the source",
            Self::StreamKind(streams) => &format!("with {streams} streams"),
            Self::Overwrite => "when the source is overwritten immediately",
            Self::RunningKernel => "when a running kernel reads it",
            Self::ImmediateRead => "when it is read immediately",
            Self::LatePost(LatePost::Neither) => "when neither rank posts late",
            Self::LatePost(LatePost::Send) => "when the send is posted late",
            Self::LatePost(LatePost::Receive) => "when the receive is posted late",
        };
        write!(out, "only {phrase}")
    }
}
