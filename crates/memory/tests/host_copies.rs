//! Tests that each host copy method copies exactly the bytes of its messages, and that accesses are bounds-checked.

use std::time::Duration;

use ferrybench_memory::{Buffer, CopyBatch, MemoryKind, StridedOffset};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Copy, Debug)]
enum Method {
    Memmove,
    NonTemporal,
    CmaRead,
    CmaWrite,
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_method_copies_exactly_the_message_bytes(
        (len, count) in prop_oneof![(0..100_usize, 0..40_usize), (0..70_000_usize, 1..3_usize)],
        offsets in [0..130_usize, 0..130_usize],
        gaps in [proptest::option::of(0..70_usize), proptest::option::of(0..70_usize)],
    ) {
        let strides = gaps.map(|gap| gap.map_or(0, |gap| len + gap));
        let size = 200 + count.max(1) * (len + 70);
        let sent: Vec<_> = (0..size).map(|index| (index % 251) as u8 + 1).collect();
        let mut expected = vec![0; size];
        for index in 0..count {
            let [from, to] = [0, 1].map(|end| offsets[end] + index * strides[end]);
            expected[to..to + len].copy_from_slice(&sent[from..from + len]);
        }

        for method in [Method::Memmove, Method::NonTemporal, Method::CmaRead, Method::CmaWrite] {
            let [from, to] = [&sent, &vec![0; size]].map(|bytes| {
                let buffer = Buffer::new(MemoryKind::Pageable, size, None).unwrap();
                buffer.write(0, bytes).unwrap();
                buffer
            });
            let remote = [&from, &to].map(|buffer| Buffer::import(&buffer.export().unwrap(), None).unwrap());
            let place = |buffer, end: usize| StridedOffset { buffer, offset: offsets[end], stride: strides[end] };
            let copies = CopyBatch { from: place(&from, 0), to: place(&to, 1), len, count };
            match method {
                Method::Memmove => copies.copy_on_host(),
                Method::NonTemporal => copies.copy_non_temporal(),
                Method::CmaRead => CopyBatch { from: place(&remote[0], 0), ..copies }.copy_with_cma().unwrap(),
                Method::CmaWrite => CopyBatch { to: place(&remote[1], 1), ..copies }.copy_with_cma().unwrap(),
            }
            let mut landed = vec![0; size];
            to.read(0, &mut landed).unwrap();
            prop_assert!(landed == expected, "{:?}", method);
        }
    }
}

#[test]
#[should_panic(expected = "outside its buffer")]
fn a_range_that_ends_past_the_buffer_is_rejected() {
    let buffer = Buffer::new(MemoryKind::Pageable, 100, None).unwrap();
    assert_eq!(buffer.range(60, 40).address(), buffer.base_address() + 60);
    buffer.range(60, 41);
}

#[test]
#[should_panic(expected = "outside its buffer")]
fn the_address_of_another_process_is_never_written_to_directly() {
    let owned = Buffer::new(MemoryKind::Pageable, 100, None).unwrap();
    let imported = Buffer::import(&owned.export().unwrap(), None).unwrap();
    let _write = imported.write_delayed(0, vec![1], Duration::ZERO);
}
