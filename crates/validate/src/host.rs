//! Fills and checks the payload pattern in host memory with the CPU, one cache-sized block at a time.
//!
//! A check works on a copy of each block. It therefore reports the bytes as they were when it read them, even if the
//! correct bytes arrive a moment later.

use ferrybench_memory::{Buffer, MessageSequence, POISON_MASK, Pattern, Result, ScanResult, Slots};
use multiversion::multiversion;

const BLOCK_WORDS: usize = 1024;
/// The size of a segment, in words. Segments are visited from last to first, to catch a copy that is still in progress.
/// The blocks within a segment are visited in ascending order, which suits the hardware prefetcher.
const SEGMENT_WORDS: usize = 32 * BLOCK_WORDS;

#[repr(align(64))]
struct Block([u64; BLOCK_WORDS]);

/// Fills `words` with the pattern, starting at word index `first` of the slot (the message and its guard bytes).
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
pub(super) fn generate(pattern: Pattern, first: usize, words: &mut [u64]) {
    let mut pattern = pattern.skip(first);
    for word in words {
        *word = pattern.next_word().to_le();
    }
}

#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn matches(pattern: Pattern, first: usize, words: &[u64]) -> bool {
    let (mut pattern, mut wrong) = (pattern.skip(first), 0);
    for word in words {
        wrong |= u64::from_le(*word) ^ pattern.next_word();
    }
    wrong == 0
}

/// Returns the first word index of each block in a slot of `total` words, in the order in which to visit them.
fn blocks(total: usize) -> impl Iterator<Item = usize> {
    let segments = (0..total).step_by(SEGMENT_WORDS).rev();
    segments.flat_map(move |segment| (segment..total.min(segment + SEGMENT_WORDS)).step_by(BLOCK_WORDS))
}

/// Writes the pattern, XORed with `invert`, to every slot.
pub(super) fn fill(buffer: &Buffer, slots: Slots, sequence: MessageSequence, invert: u64) -> Result<()> {
    let (mut block, total) = (Block([0; BLOCK_WORDS]), slots.stride() / 8);
    for index in (0..slots.count).rev() {
        let pattern = sequence.pattern(index).xor(invert);
        for first in blocks(total) {
            let words = &mut block.0[..BLOCK_WORDS.min(total - first)];
            generate(pattern, first, words);
            buffer.write(slots.slot_offset(index) + first * 8, bytemuck::cast_slice(words))?;
        }
    }
    Ok(())
}

/// Checks every slot, and returns the index and the scan result of the first one with a mismatch.
pub(super) fn check(buffer: &Buffer, slots: Slots, sequence: MessageSequence) -> Result<Option<(usize, ScanResult)>> {
    let (mut block, total, mut found) = (Block([0; BLOCK_WORDS]), slots.stride() / 8, None);
    for index in (0..slots.count).rev() {
        let mut result = ScanResult::default();
        for first in blocks(total) {
            let words = &mut block.0[..BLOCK_WORDS.min(total - first)];
            buffer.read(slots.slot_offset(index) + first * 8, bytemuck::cast_slice_mut(words))?;
            scan(&mut result, sequence.pattern(index), slots.len, first, words);
        }
        if result.bad_bytes > 0 {
            found = Some((index, result));
        }
    }
    Ok(found)
}

/// Adds the mismatches in `words`, which start at word index `first` in the slot of a message of `len` bytes.
fn scan(result: &mut ScanResult, pattern: Pattern, len: usize, first: usize, words: &[u64]) {
    let guard = pattern.xor(POISON_MASK);
    let within = |word: usize| word.saturating_sub(first).min(words.len());
    let [start, partial, after] =
        [Slots::GUARD / 8, (Slots::GUARD + len) / 8, (Slots::GUARD + len).div_ceil(8)].map(within);
    let is_expected = |at: usize| u64::from_le(words[at]) == pattern.received_word(first + at, len);
    if matches(guard, first, &words[..start])
        && matches(pattern, first + start, &words[start..partial])
        && (partial..after).all(is_expected)
        && matches(guard, first + after, &words[after..])
    {
        return;
    }
    for (index, actual) in (first..).zip(words.iter().copied().map(u64::from_le)) {
        let wrong = actual ^ pattern.received_word(index, len);
        if wrong == 0 {
            continue;
        }
        if result.bad_bytes == 0 || index < result.first_word {
            (result.first_word, result.actual) = (index, actual);
        }
        result.end = result.end.max(index as u64 * 8 + 8 - u64::from(wrong.leading_zeros() / 8));
        result.bad_bytes += wrong.to_le_bytes().iter().filter(|&&byte| byte != 0).count() as u64;
    }
}
