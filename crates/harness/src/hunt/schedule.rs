//! Generates the trials of a stress test from its scenarios and message sizes. The seed determines the sequence.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use fastrand::Rng;
use ferrybench_memory::{GPU_PAGE, Slots};
use itertools::Itertools;
use strum::{Display, EnumIter, IntoEnumIterator};

use super::room::Room;
use super::trial::{Late, Layout, Read, Source, Streams, Trial};

/// Byte offsets from an aligned address that have exposed real bugs. Random offsets are tried as well.
const OFFSETS: [usize; 6] = [0, 1, 3, 4, 11, 128];
/// The window of a reallocation trial. It is small because allocation is slow and a stale mapping affects any message.
const REALLOCATED_WINDOW: usize = 2;
/// After the first round, every other scenario runs this many times for each run of the slow reallocation scenario.
const TURNS: usize = 6;

/// A usage pattern that is known to expose data corruption. The record counts trials under these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Provocation {
    Sizes,
    Offsets,
    AcrossPages,
    SharedPage,
    Windows,
    ManyAllocations,
    Reallocation,
    Overwrite,
    RunningKernel,
    PageableCopy,
    BlockingStream,
    NonBlockingStream,
}

/// The inputs from which the trials of one cell are generated. They are the same on both ranks.
pub(super) struct Schedule {
    /// The message sizes in bytes, in ascending order. See [`boundary_sizes`].
    pub(super) sizes: Vec<usize>,
    pub(super) room: Room,
    /// The number of messages in a full window.
    pub(super) window: usize,
    /// The ranks that have device buffers.
    pub(super) on_device: Vec<usize>,
    /// The only kind of stream to use, or `None` for both kinds.
    pub(super) streams: Option<Streams>,
}

/// Returns the sizes in `range` at which bugs are most likely, in ascending order: every power of two and protocol
/// threshold, one byte below and above each, and both ends of the range.
pub(super) fn ladder(range: &RangeInclusive<usize>, limits: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let edges = (0..usize::BITS).map(|power| 1 << power).chain(limits);
    let sizes = edges.flat_map(|edge: usize| [edge.saturating_sub(1), edge, edge.saturating_add(1)]);
    let sizes: BTreeSet<_> = sizes.chain([*range.start(), *range.end()]).filter(|size| range.contains(size)).collect();
    sizes.into_iter().collect()
}

impl Schedule {
    /// Returns the trials that every passing cell has run, shuffled: every boundary size in both directions, and every
    /// other scenario at one size between each two adjacent boundaries.
    pub(super) fn first_round(&self, seed: u32) -> Vec<(Provocation, Trial)> {
        let (mut random, mut trials) = (Rng::with_seed(seed.into()), Vec::new());
        for provocation in self.provocations() {
            let sizes = self.sizes_for(provocation);
            let is_one_edge = |size: &usize, next: &usize| provocation != Provocation::Sizes && size + 1 == *next;
            let past_edges = sizes.chunk_by(is_one_edge).filter_map(<[_]>::last);
            for &size in sizes.first().into_iter().chain(past_edges).dedup() {
                let turns = [0, 1].map(|turn| self.trial(provocation, size, turn, &mut random));
                let turns = turns.into_iter().dedup_by(|a, b| (a.sender, a.late) == (b.sender, b.late));
                trials.extend(turns.map(|trial| (provocation, trial)));
            }
        }
        random.shuffle(&mut trials);
        trials
    }

    /// Returns an endless sequence of trials that cycles through the scenarios and adds random properties of others.
    /// About a third of the sizes are drawn from between the boundary sizes.
    pub(super) fn sequel(&self, seed: u32) -> impl Iterator<Item = (Provocation, Trial)> {
        let mut random = Rng::with_seed(!u64::from(seed));
        let choices = self.provocations().map(|provocation| (provocation, self.sizes_for(provocation)));
        let choices: Vec<_> = choices.filter(|(_, sizes)| !sizes.is_empty()).collect();
        let turns = (0..TURNS).flat_map(|lap| {
            choices.iter().positions(move |(provocation, _)| lap == 0 || *provocation != Provocation::Reallocation)
        });
        turns.collect_vec().into_iter().cycle().map(move |turn| {
            let (provocation, ref sizes) = choices[turn];
            let rung = random.usize(..sizes.len());
            let size = if random.u8(..3) == 0 {
                random.usize(sizes[rung.saturating_sub(3)]..=sizes[rung])
            } else {
                sizes[rung]
            };
            let trial = self.trial(provocation, size, random.usize(..2), &mut random);
            (provocation, self.mix(trial, &mut random))
        })
    }

    /// Adapts another cell's trial to this cell's window and streams. Returns `None` if its size is out of range or
    /// does not fit.
    pub(super) fn adopt(&self, trial: Trial) -> Option<Trial> {
        let (window, streams) = (trial.window.min(self.window), self.streams.unwrap_or(trial.streams));
        let is_in_range = (self.sizes[0]..=self.sizes[self.sizes.len() - 1]).contains(&trial.size);
        Some(Trial { window, streams, ..trial }).filter(|trial| is_in_range && self.room.window(trial) > 0)
    }

    /// Returns the scenarios that apply to this cell's buffers and streams.
    fn provocations(&self) -> impl Iterator<Item = Provocation> {
        let has_gpu = !self.on_device.is_empty();
        Provocation::iter().filter(move |provocation| match provocation {
            Provocation::RunningKernel | Provocation::PageableCopy => has_gpu,
            Provocation::BlockingStream => has_gpu && self.streams != Some(Streams::NonBlocking),
            Provocation::NonBlockingStream => has_gpu && self.streams != Some(Streams::Blocking),
            _ => true,
        })
    }

    /// Returns the sizes at which at least one message of a scenario fits in the buffers.
    fn sizes_for(&self, provocation: Provocation) -> Vec<usize> {
        let fits = |&size: &usize| self.room.window(&self.trial(provocation, size, 0, &mut Rng::with_seed(0))) > 0;
        self.sizes.iter().copied().filter(fits).collect()
    }

    /// Builds a trial for a scenario. `variant` is 0 or 1, and selects the sender or whether one side posts late.
    fn trial(&self, provocation: Provocation, size: usize, turn: usize, random: &mut Rng) -> Trial {
        let streams = self.streams.unwrap_or(if random.bool() { Streams::Blocking } else { Streams::NonBlocking });
        let lone = Trial { sender: Some(turn), read: Read::AtOnce, streams, ..Trial::plain(size) };
        let full = Trial { sender: None, window: self.window, ..lone };
        let on_device = self.on_device.iter().copied().cycle().nth(turn);
        let from_device = Trial { sender: on_device, ..lone };
        match provocation {
            Provocation::Sizes => lone,
            Provocation::Offsets => Trial { starts: unaligned(random), ..lone },
            Provocation::AcrossPages => Trial { starts: [GPU_PAGE - (size / 2).min(GPU_PAGE / 4); 2], ..lone },
            Provocation::SharedPage => {
                Trial { layout: Layout::SharedPage, sender: None, starts: unaligned(random), ..lone }
            }
            Provocation::Windows => Trial { late: [Late::InStep, Late::Receive][turn], ..full },
            Provocation::ManyAllocations => {
                Trial { layout: Layout::ManyAllocations, late: [Late::InStep, Late::Send][turn], ..full }
            }
            Provocation::Reallocation => {
                Trial { layout: Layout::Reallocated, window: self.window.min(REALLOCATED_WINDOW), ..full }
            }
            Provocation::Overwrite => Trial { overwrite: true, read: Read::Later, ..lone },
            Provocation::RunningKernel => {
                Trial { sender: on_device.map(|rank| 1 - rank), read: Read::RunningKernel, ..lone }
            }
            Provocation::PageableCopy => Trial { source: Source::PageableCopy, ..from_device },
            Provocation::BlockingStream => {
                Trial { source: Source::SlowKernel, streams: Streams::Blocking, ..from_device }
            }
            Provocation::NonBlockingStream => {
                Trial { source: Source::SlowKernel, streams: Streams::NonBlocking, ..from_device }
            }
        }
    }

    /// Adds properties of other scenarios to a trial, each with a probability of one in five.
    fn mix(&self, mut trial: Trial, random: &mut Rng) -> Trial {
        let [unalign, widen, both, overwrite, late] = [(); 5].map(|()| random.u8(..5) == 0);
        if unalign && trial.starts == [Slots::USUAL_START; 2] {
            trial.starts = unaligned(random);
        }
        if widen && trial.window == 1 {
            trial.window = random.usize(1..=self.window);
        }
        if late {
            trial.late = if random.bool() { Late::Send } else { Late::Receive };
        }
        Trial { sender: trial.sender.filter(|_| !both), overwrite: trial.overwrite || overwrite, ..trial }
    }
}

/// Returns random start offsets for a source and a destination, at least one of which is unaligned.
fn unaligned(random: &mut Rng) -> [usize; 2] {
    let mut offset = |least: usize| {
        OFFSETS.get(random.usize(least..OFFSETS.len() + 2)).copied().unwrap_or_else(|| random.usize(1..Slots::GUARD))
    };
    let mut starts = [offset(0), offset(1)].map(|offset| Slots::USUAL_START + offset);
    random.shuffle(&mut starts);
    starts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hunt::room::ALLOCATIONS;

    fn schedule(range: RangeInclusive<usize>, window: usize, on_device: &[usize]) -> Schedule {
        let (sizes, room) = (ladder(&range, [56, 3 << 20, usize::MAX]), Room::new(*range.end(), window));
        Schedule { sizes, room, window, on_device: on_device.into(), streams: None }
    }

    #[test]
    fn the_first_round_covers_every_boundary_size_in_both_directions_and_every_scenario() {
        let schedule = schedule(0..=8 << 20, 64, &[1]);
        let round = schedule.first_round(7);
        for size in [0, 1, 55, 56, 57, 32_767, 32_768, 32_769, (3 << 20) + 1, 8 << 20] {
            let senders = round.iter().filter(|(_, trial)| trial.size == size).filter_map(|(_, trial)| trial.sender);
            assert_eq!(senders.unique().count(), 2, "{size}");
        }
        for (wanted, band) in Provocation::iter().cartesian_product([33..=56, 57..=64, 32_769..=65_536]) {
            let mut trials = round.iter().filter(|(provocation, _)| *provocation == wanted);
            assert!(trials.any(|(_, trial)| band.contains(&trial.size)), "{wanted} in {band:?}");
        }
        assert!(round.iter().all(|(_, trial)| trial.source == Source::Ready || trial.sender == Some(1)));
        let is_full = |trial: &Trial| schedule.room.window(trial) == 64 && trial.sender.is_none();
        assert!(round.iter().any(|(_, trial)| is_full(trial) && schedule.room.rows(trial).len() == ALLOCATIONS));
    }

    #[test]
    fn the_seed_determines_the_trials() {
        let schedule = schedule(0..=1 << 20, 64, &[0, 1]);
        let trials = |seed| schedule.first_round(seed).into_iter().chain(schedule.sequel(seed).take(100)).collect_vec();
        assert!(trials(1) == trials(1) && trials(1) != trials(2));
    }

    #[test]
    fn every_trial_fits_its_buffers_and_round_trips_through_text() {
        let ranges = [0..=0, 5..=5, 0..=8 << 20, 3 << 20..=100 << 20];
        for (range, window) in ranges.into_iter().cartesian_product([1, 64, 8192]) {
            let schedule = schedule(range.clone(), window, &[0]);
            for (_, trial) in schedule.first_round(3).into_iter().chain(schedule.sequel(3).take(3000)) {
                let read: Trial = trial.to_string().parse().unwrap();
                assert_eq!(
                    Trial {
                        streams: if trial.source == Source::SlowKernel { read.streams } else { trial.streams },
                        ..read
                    },
                    trial
                );
                let (rows, size) = (schedule.room.rows(&trial), schedule.room.buffer_size(&trial));
                assert!(range.contains(&trial.size) && rows.iter().all(|rows| rows.from.count > 0), "{trial}");
                assert_eq!(rows.iter().map(|rows| rows.to.count).sum::<usize>(), schedule.room.window(&trial));
                for rows in rows {
                    assert!(rows.from.buffer_size().max(rows.to.buffer_size()) <= size, "{trial}");
                    assert!(trial.layout != Layout::SharedPage || rows.to.start >= rows.from.buffer_size());
                }
            }
        }
    }
}
