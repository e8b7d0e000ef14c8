//! The structs that the kernels take and share with the host, as `kernels/*.cu` declares and
//! explains them. The emulated device of the tests reads the same definitions.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};

/// How the name of an emulated GPU begins. Such a device never produces a result.
pub const STAND_IN_NAME: &str = "ferrybench emulated";

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ResidentArgs {
    pub doorbell: u64,
    pub relay: u64,
    pub counters: [u64; 2],
    pub tag: u64,
    pub launch: u64,
    pub idle_cycles: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PatternArgs {
    pub base: u64,
    pub stride: u64,
    pub len: u64,
    pub series: u64,
    pub first_message: u64,
    pub invert: u64,
    pub delay: u64,
    pub findings: u64,
    pub failed: u64,
    pub gate: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Finding {
    pub first: [u64; 4],
    pub end: u64,
    pub bad_bytes: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TouchArgs {
    pub base: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HandleArgs {
    pub base: u64,
    pub stride: u64,
    pub len: u64,
    pub writes: u64,
}

/// The doorbell, which starts with the words of a command.
pub mod doorbell {
    use std::array;
    use std::ops::Range;

    /// Indices of words.
    pub const STOP: usize = 7;
    pub const MAILBOX: Range<usize> = 16..20;
    pub const ENDED: usize = 32;

    /// Where the tag starts in each word of a command or a letter.
    pub const TAG_SHIFT: u32 = 56;
    /// Flags above the length.
    pub const CARRIED: u64 = 1 << 55;
    pub const MAILED: u64 = 1 << 54;
    pub const GENTLE: u64 = 1 << 53;
    pub const SECOND: u64 = 1 << 52;

    /// What four words hold beside their tags.
    pub const LETTER_BYTES: usize = 28;

    #[inline]
    pub fn to_words(bytes: [u8; LETTER_BYTES]) -> [u64; 4] {
        array::from_fn(|word| u64::from_le_bytes(array::from_fn(|at| if at < 7 { bytes[7 * word + at] } else { 0 })))
    }

    #[inline]
    pub fn to_bytes(words: [u64; 4]) -> [u8; LETTER_BYTES] {
        array::from_fn(|at| words[at / 7].to_le_bytes()[at % 7])
    }
}

/// Room for a `Doorbell` or a `Relay`.
pub const CONTROL_BYTES: usize = 512;
