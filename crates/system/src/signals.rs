//! What this process has inherited about signals.

use crate::{field, read};

/// Whether it is set to ignore the signal of this number, as `nohup` sets a hang-up.
pub fn ignores_signal(number: i32) -> bool {
    let mask = || u64::from_str_radix(field(&read("/proc/self/status")?, "SigIgn")?, 16).ok();
    mask().is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}
