//! Reads which signals this process ignores, a setting that it may have inherited from its parent.

use crate::{field_value, read_trimmed};

/// Returns whether this process ignores the signal with this number, as it ignores SIGHUP under `nohup`.
pub fn ignores_signal(number: i32) -> bool {
    let mask = || u64::from_str_radix(field_value(&read_trimmed("/proc/self/status")?, "SigIgn")?, 16).ok();
    mask().is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}
