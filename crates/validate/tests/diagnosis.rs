//! Tests that each kind of corruption is classified correctly, at any position in a message and at any alignment.

use ferrybench_memory::{Buffer, MemoryKind, MessageSequence, Slots};
use ferrybench_validate::{Corruption, MessageLog, PatternChecker};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Three logged windows of three messages each: one from rank 0, one from rank 1, and rank 0's window under test.
struct Fixture {
    checker: PatternChecker,
    log: MessageLog,
    slots: Slots,
    windows: [MessageSequence; 3],
}

impl Fixture {
    fn new(len: usize, start: usize) -> Self {
        let (mut log, slots) = (MessageLog::new(11, 2), Slots { len, count: 3, start });
        let windows = [0, 1, 0].map(|sender| log.next_sequence(sender, slots, 3));
        Self { checker: PatternChecker::new(None).unwrap(), log, slots, windows }
    }

    fn buffer(&self) -> Buffer {
        Buffer::new(MemoryKind::Pageable, self.slots.buffer_size(), None).unwrap()
    }

    /// Returns the bytes of a message as it is sent, or as its source looks after it has been overwritten.
    fn message(&self, row: usize, slot: usize, overwritten: bool) -> Vec<u8> {
        let (buffer, sequence, mut bytes) = (self.buffer(), self.windows[row], vec![0; self.slots.len]);
        self.checker.fill(&buffer, self.slots, sequence).unwrap();
        if overwritten {
            self.checker.overwrite_source(&buffer, self.slots, sequence, None).unwrap();
        }
        buffer.read(self.slots.message_offset(slot), &mut bytes).unwrap();
        bytes
    }

    /// Delivers the window under test with the given bytes as its second message, and returns the diagnosis.
    fn diagnose(&self, received: &[u8]) -> (Corruption, String) {
        let (buffer, sequence) = (self.buffer(), self.windows[2]);
        self.checker.poison(&buffer, self.slots, sequence).unwrap();
        for (slot, bytes) in [&self.message(2, 0, false), received, &self.message(2, 2, false)].into_iter().enumerate()
        {
            buffer.write(self.slots.message_offset(slot), bytes).unwrap();
        }
        let found = self.checker.check(&buffer, self.slots, sequence).unwrap().unwrap();
        let diagnosis =
            self.checker.diagnose(&buffer, (self.slots, sequence), &found, sequence.first_message, &self.log);
        diagnosis.map(|diagnosis| (diagnosis.kind, diagnosis.evidence)).unwrap()
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_foreign_chunk_is_traced_to_its_origin(len in 200..40_000_usize, start in 256..600_usize, chunk in 24..100_usize, from: usize, to: usize) {
        let (fixture, [from, to]) = (Fixture::new(len, start), [from, to].map(|at| at % (len - chunk)));
        let origins = [
            ((0, 1, false), Corruption::EarlierMessage),
            ((0, 2, true), Corruption::EarlierMessage),
            ((1, 1, false), Corruption::OtherSender),
            ((2, 0, false), Corruption::OtherSlot),
            ((2, 2, false), Corruption::OtherSlot),
            ((2, 1, false), Corruption::Shifted),
        ];
        prop_assume!(from != to);
        for ((row, slot, overwritten), kind) in origins {
            let mut received = fixture.message(2, 1, false);
            received[to..][..chunk].copy_from_slice(&fixture.message(row, slot, overwritten)[from..][..chunk]);
            prop_assert_eq!(fixture.diagnose(&received).0, kind);
        }
    }

    #[test]
    fn swapped_chunks_and_flipped_bits_are_distinguished(chunk in 24..5000_usize, gap in 0..300_usize, at: usize, bit in 0..8_u8) {
        let fixture = Fixture::new(2 * chunk + gap, 4096 + gap);
        let (mut swapped, mut flipped) = (fixture.message(2, 1, false), fixture.message(2, 1, false));
        let (first, rest) = swapped.split_at_mut(chunk);
        first.swap_with_slice(&mut rest[gap..]);
        prop_assert_eq!(fixture.diagnose(&swapped).0, Corruption::Swapped);
        flipped[at % fixture.slots.len] ^= 1 << bit;
        prop_assert_eq!(fixture.diagnose(&flipped), (Corruption::FlippedBits, "1 bit in 1 B".into()));
    }
}

#[test]
fn missing_extra_and_unknown_bytes_are_classified() {
    let fixture = Fixture::new(1000, 4097);
    let right = fixture.message(2, 1, false);
    let with = |bytes: &[u8]| [&right[..100], bytes, &right[100 + bytes.len()..]].concat();
    let poison: Vec<_> = right[100..300].iter().map(|byte| !byte).collect();
    let garbled: Vec<_> = right[100..103].iter().map(|byte| byte ^ 0x7E).collect();
    for (received, kind, evidence) in [
        (Vec::new(), Corruption::NeverWritten, "no byte of it arrived"),
        (with(&poison), Corruption::NeverWritten, "200 of its 1000 B did not arrive"),
        (right[..999].into(), Corruption::Truncated, "only 999 of its 1000 B arrived"),
        ([&right[..], &[0; 5]].concat(), Corruption::Overrun, "5 B written after the message"),
        (
            with(&fixture.message(2, 1, true)[100..200]),
            Corruption::EarlyCompletion,
            "its source was read after its send had completed",
        ),
        (with(&[0; 500]), Corruption::Unknown, "zeros"),
        (with(&[7; 500]), Corruption::Unknown, "they belong to no recent message"),
        (with(&garbled), Corruption::Unknown, "too few to trace"),
    ] {
        assert_eq!(fixture.diagnose(&received), (kind, evidence.into()));
    }
}
