//! Evenly spaced messages of one length, so that telling the peer of a whole window takes a few words.

use std::collections::VecDeque;

use crate::regions::Span;

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) first: Span,
    pub(super) stride: usize,
    pub(super) count: usize,
}

impl Run {
    /// Adds each span to the last of `runs`, or else as a new one.
    #[inline]
    pub(super) fn append(runs: &mut VecDeque<Self>, spans: &[Span]) {
        let mut last = runs.pop_back();
        for &span in spans {
            if !last.as_mut().is_some_and(|run| run.extend(span)) {
                runs.extend(last.replace(Self { first: span, stride: 0, count: 1 }));
            }
        }
        runs.extend(last);
    }

    /// Adds `span` if it continues the run.
    #[inline]
    fn extend(&mut self, span: Span) -> bool {
        if (span.region, span.len) != (self.first.region, self.first.len) || span.offset < self.first.offset {
            return false;
        }
        let distance = span.offset - self.first.offset;
        if self.count == 1 {
            self.stride = distance;
        }
        let continues = distance == self.stride * self.count;
        self.count += usize::from(continues);
        continues
    }

    /// Drops the first `count` messages, and says whether that was all of them.
    pub(super) fn consume(&mut self, count: usize) -> bool {
        self.first.offset += count * self.stride;
        self.count -= count;
        self.count == 0
    }
}
