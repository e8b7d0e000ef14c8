//! How long the lists of facts may be.

use std::fmt;
use std::marker::PhantomData;

use ferrybench_results::matrix::MAX_RANKS;
use serde::de::{Deserialize, Deserializer, IgnoredAny, SeqAccess, Visitor};

/// The most GPUs of a rank, and the most adapters.
pub(crate) const MAX_DEVICES: usize = 64;
pub(crate) const MAX_TRIALS: usize = 32 * MAX_RANKS;
/// The most of anything that one device has.
pub(crate) const MAX_PARTS: usize = 255;

/// Reads a list up to one item beyond its limit, which is enough to refuse it. The two bytes of `{}` can take hundreds.
pub(crate) fn bounded<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MOST: usize>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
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

    input.deserialize_seq(List(MOST, PhantomData))
}
