//! Tests the guarantees of the payload pattern on host buffers. The conformance suite tests the same for the kernels.

use std::collections::HashSet;

use ferrybench_memory::{Buffer, CopyBatch, MemoryKind, MessageSequence, Slots, StridedOffset};
use ferrybench_validate::{Mismatch, PatternChecker};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

struct Transfer {
    source: Buffer,
    destination: Buffer,
    slots: Slots,
    sequence: MessageSequence,
    checker: PatternChecker,
}

impl Transfer {
    /// Allocates a filled source and a poisoned destination for `count` messages of `len` bytes.
    fn prepared(len: usize, count: usize) -> Self {
        let (slots, sequence) =
            (Slots::new(len, count), MessageSequence { first_message: 40, ..MessageSequence::new(7, 0) });
        let [source, destination] =
            [(); 2].map(|()| Buffer::new(MemoryKind::Pageable, slots.buffer_size(), None).unwrap());
        let checker = PatternChecker::new(None).unwrap();
        checker.fill(&source, slots, sequence).unwrap();
        checker.poison(&destination, slots, sequence).unwrap();
        Self { source, destination, slots, sequence, checker }
    }

    fn copy(self, len: usize) -> Self {
        let place =
            |buffer| StridedOffset { buffer, offset: self.slots.message_offset(0), stride: self.slots.stride() };
        let copies =
            CopyBatch { to: place(&self.destination), from: place(&self.source), len, count: self.slots.count };
        copies.copy_on_host();
        self
    }

    fn check(&self) -> Option<Mismatch> {
        self.checker.check(&self.destination, self.slots, self.sequence).unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_correct_copy_passes(len in 0..600_000_usize, count in 1..4_usize) {
        prop_assert_eq!(Transfer::prepared(len, count).copy(len).check(), None);
    }

    #[test]
    fn one_flipped_bit_is_found_exactly(len in 0..20_000_usize, slot in 0..3_usize, at: u16, bit in 0..8_u8) {
        let transfer = Transfer::prepared(len, 3).copy(len);
        let offset = (usize::from(at) % (len + 512)) as i64 - 256;
        let position = (transfer.slots.message_offset(slot) as i64 + offset) as usize;
        let mut byte = [0];
        transfer.destination.read(position, &mut byte).unwrap();
        let actual = vec![byte[0] ^ (1_u8 << bit)];
        transfer.destination.write(position, &actual).unwrap();
        let found = Mismatch { message: 40 + slot as u64, offset, extent: 1, bad_bytes: 1, expected: byte.to_vec(), actual };
        prop_assert_eq!(transfer.check(), Some(found));
    }

    #[test]
    fn every_missing_or_extra_byte_is_detected(len in 0..600_000_usize, error in 1..200_usize, short: bool) {
        let copied = if short { len.saturating_sub(error * 2000) } else { len + error };
        prop_assume!(copied != len);
        let found = Transfer::prepared(len, 2).copy(copied).check().unwrap();
        let wrong = copied.abs_diff(len) as u64;
        prop_assert_eq!((found.message, found.offset), (40, copied.min(len) as i64));
        prop_assert_eq!((found.extent, found.bad_bytes), (wrong, wrong));
    }
}

#[test]
fn no_word_repeats_across_offsets_messages_senders_or_seeds() {
    let mut seen = HashSet::new();
    for sequence in
        [MessageSequence::new(1, 0), MessageSequence::new(1, 1), MessageSequence::new(2, 0), MessageSequence::new(0, 0)]
    {
        for message in 0..4 {
            let far = (16..40).map(|power| 1 << power);
            for index in (0..1 << 16).chain(far) {
                assert!(seen.insert(sequence.pattern(message).word(index)), "{sequence:?} {message} {index}");
            }
        }
    }
}
