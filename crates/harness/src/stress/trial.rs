//! Describes one exchange of a stress test as plain data, and converts it to and from the text of `--replay`.
//!
//! Each field but the size has a simplest value, its baseline. Minimizing a failure resets as many fields as possible
//! to their baseline. The text gives the size and the fields that differ from their baseline, as in
//! `size=4096,window=8,from=both,overwrite`.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ferrybench_memory::{GPU_PAGE, Slots};
use ferrybench_record::text::parse_size;
use itertools::Itertools;
use strum::{Display, EnumString, VariantNames};

use crate::plan::Plan;

/// One exchange between two ranks: its messages, their placement in memory, and the timing of writes and reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    /// The size of each message in bytes.
    pub(super) size: usize,
    /// The number of messages that are posted together. Fewer are sent if the buffers cannot hold them all.
    pub(super) window: usize,
    /// The rank that sends, or `None` if both send at once.
    pub(super) sender: Option<usize>,
    /// The byte offsets of the first message in its source buffer and in its destination buffer.
    pub(super) start_offsets: [usize; 2],
    pub(super) layout: BufferLayout,
    pub(super) source: SourceWrite,
    pub(super) streams: StreamKind,
    /// Whether each source is overwritten as soon as its send completes.
    pub(super) overwrite: bool,
    pub(super) read: ReadTiming,
    pub(super) late: LatePost,
}

/// The allocations that hold a trial's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum BufferLayout {
    /// Sources are in one allocation and destinations in another. Both last for the whole round.
    #[strum(to_string = "apart")]
    Separate,
    /// Sources and destinations are adjacent in one allocation, so that they can share a GPU page.
    SharedPage,
    /// The window is spread over more allocations than a registration or IPC cache commonly holds.
    ManyAllocations,
    /// The buffers are allocated for each exchange and freed after it.
    Reallocated,
}

/// How a device source buffer is filled with the bytes to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum SourceWrite {
    /// The source is completely written before the exchange starts.
    Ready,
    /// The source is uploaded from pageable memory just before the send. Such a copy can return before it is done.
    PageableCopy,
    /// A slow kernel writes the source, and the transport is given the event that marks the kernel's end.
    SlowKernel,
}

/// The kind of CUDA stream on which the stress test's own kernels write a source buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum StreamKind {
    /// A stream that synchronizes implicitly with the default stream.
    Blocking,
    /// A stream created with `CU_STREAM_NON_BLOCKING`, which does not synchronize with the default stream.
    NonBlocking,
}

/// When a destination buffer is first read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum ReadTiming {
    /// The destination is read after both ranks have completed all their requests.
    #[strum(to_string = "read-later")]
    Later,
    /// The destination is read as soon as its message completes.
    #[strum(to_string = "read-at-once")]
    Immediate,
    /// The destination is read as soon as its message completes, by a kernel that is already running.
    RunningKernel,
}

/// Which operation, the send or the receive, is posted with a delay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum LatePost {
    #[strum(to_string = "in-step")]
    Neither,
    #[strum(to_string = "late-send")]
    Send,
    #[strum(to_string = "late-receive")]
    Receive,
}

impl Trial {
    /// The largest allowed start offset, in bytes.
    pub(super) const MAX_START_OFFSET: usize = GPU_PAGE;

    /// Returns the baseline trial: one aligned message from rank 0, written in advance and read after the exchange.
    pub(super) fn simplest(size: usize) -> Self {
        Self {
            size,
            window: 1,
            sender: Some(0),
            start_offsets: [Slots::DEFAULT_START; 2],
            layout: BufferLayout::Separate,
            source: SourceWrite::Ready,
            streams: StreamKind::NonBlocking,
            overwrite: false,
            read: ReadTiming::Later,
            late: LatePost::Neither,
        }
    }

    pub(super) fn is_sent_by(&self, rank: usize) -> bool {
        self.sender.is_none_or(|sender| sender == rank)
    }

    pub(super) fn needs_gpu(&self) -> bool {
        self.source != SourceWrite::Ready || self.read == ReadTiming::RunningKernel
    }

    /// Returns the text of every field, in a fixed order. The kind of stream appears only where it has an effect.
    fn tokens(&self) -> [String; 10] {
        let uses_stream = self.source == SourceWrite::SlowKernel || self.overwrite;
        [
            format!("size={}", self.size),
            format!("window={}", self.window),
            format!("from={}", self.sender.map_or("both".into(), |rank| rank.to_string())),
            format!("starts={}:{}", self.start_offsets[0], self.start_offsets[1]),
            self.layout.to_string(),
            self.source.to_string(),
            if uses_stream { self.streams } else { StreamKind::NonBlocking }.to_string(),
            if self.overwrite { "overwrite" } else { "" }.into(),
            self.read.to_string(),
            self.late.to_string(),
        ]
    }

    /// Sets the field that one comma-separated token names. Returns `None` if the token is unknown or out of range.
    fn apply_token(&mut self, token: &str) -> Option<()> {
        let parse_in = |text: &str, range: RangeInclusive<usize>| text.parse().ok().filter(|n| range.contains(n));
        let start = |text| parse_in(text, Slots::GUARD..=Self::MAX_START_OFFSET);
        match token.split_once('=') {
            Some(("size", size)) => self.size = parse_size(size).ok().filter(|&size| size <= Plan::MAX_SIZE)?,
            Some(("window", count)) => self.window = parse_in(count, 1..=Plan::MAX_WINDOW)?,
            Some(("from", "both")) => self.sender = None,
            Some(("from", rank)) => self.sender = Some(parse_in(rank, 0..=1)?),
            Some(("starts", both)) => {
                let (source, destination) = both.split_once(':')?;
                self.start_offsets = [start(source)?, start(destination)?];
            }
            None if token == "overwrite" => self.overwrite = true,
            _ => (token.parse().map(|layout| self.layout = layout))
                .or_else(|_| token.parse().map(|source| self.source = source))
                .or_else(|_| token.parse().map(|streams| self.streams = streams))
                .or_else(|_| token.parse().map(|read| self.read = read))
                .or_else(|_| token.parse().map(|late| self.late = late))
                .ok()?,
        }
        Some(())
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let tokens = self.tokens().into_iter().zip(Self::simplest(usize::MAX).tokens());
        out.write_str(&tokens.filter(|(token, baseline)| token != baseline).map(|(token, _)| token).join(","))
    }
}

/// Passes each comma-separated token of a trial's text to `apply`, in lower case. Fails on the first that it rejects.
pub(super) fn apply_tokens(text: &str, mut apply: impl FnMut(&str) -> Option<()>) -> Result<(), String> {
    text.split(',').try_for_each(|word| {
        apply(&word.trim().to_lowercase()).ok_or(format!("'{word}' is not a valid part of a trial, or is out of range"))
    })
}

impl FromStr for Trial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut trial = Self::simplest(usize::MAX);
        apply_tokens(text, |token| trial.apply_token(token))?;
        if trial.size == usize::MAX { Err("a trial needs size=BYTES".into()) } else { Ok(trial) }
    }
}
