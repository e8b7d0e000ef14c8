//! Limits on the lengths of the lists in a facts file (the output of `ferry doctor --json`), and a deserializer that
//! bounds the memory that they take.

use std::fmt;
use std::marker::PhantomData;

use ferrybench_record::matrix::MAX_RANKS;
use serde::de::{Deserialize, Deserializer, IgnoredAny, SeqAccess, Visitor};

/// The most GPUs of one rank, and also the most NICs.
pub(crate) const MAX_DEVICES: usize = 64;
/// The most values of one rank that could not be read.
pub(crate) const MAX_UNREAD: usize = 64 * MAX_DEVICES;
pub(crate) const MAX_TRIALS: usize = 32 * MAX_RANKS;
/// The most entries in any list of one device: PCIe hops, NVLinks, P2P peers, ports or registrations.
pub(crate) const MAX_DEVICE_ENTRIES: usize = 255;

/// Deserializes a list but keeps at most `MAX` + 1 items, which is enough for a later check to reject it. Without this
/// bound, each two-byte `{}` in a file could take hundreds of bytes of memory.
pub(crate) fn bounded<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MAX: usize>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    struct BoundedList<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for BoundedList<T> {
        type Value = Vec<T>;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("a sequence")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
            let mut kept = Vec::new();
            while let Some(item) = items.next_element()? {
                kept.push(item);
                if kept.len() > self.0 {
                    return IgnoredAny.visit_seq(items).map(|_| kept);
                }
            }
            Ok(kept)
        }
    }

    input.deserialize_seq(BoundedList(MAX, PhantomData))
}
