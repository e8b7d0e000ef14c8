//! Rust mirrors of the structs and constants that the host shares with the kernels. `kernels/*.cu` documents their
//! fields. The GPU emulator uses these definitions too.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};

/// The prefix of an emulated GPU's name. Results from such a GPU are marked as not being real measurements.
pub const EMULATED_GPU_NAME: &str = "ferrybench emulated";

/// The argument of the persistent copy kernel, `ferry_resident`.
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

/// The argument of the kernels `ferry_fill` and `ferry_check`.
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

/// The mismatches that `ferry_check` found in one slot (a message and its guard bytes).
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SlotFinding {
    pub first: [u64; 4],
    pub end: u64,
    pub bad_bytes: u64,
}

/// The argument of `ferry_touch`, which reads and rewrites a range of managed memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TouchArgs {
    pub base: u64,
    pub len: u64,
}

/// The argument of `ferry_handle`, which reads each message of a batch and optionally rewrites it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct HandleArgs {
    pub base: u64,
    pub stride: u64,
    pub len: u64,
    pub writes: u64,
}

/// The layout of the doorbell: the pinned host memory that the persistent kernel polls. Words 0 to 6 hold a command:
/// the destination, the length word (the message length and the flags below), the value for the completion counter, and
/// four operands. Each of them also holds the command's tag, a wrapping sequence number.
pub mod doorbell {
    use std::array;
    use std::ops::Range;

    /// The index of the word in which the host writes the number of the launch that must exit.
    pub const STOP: usize = 7;
    /// The indices of the mailbox: the words in which the kernel returns an inline device-to-host message.
    pub const MAILBOX: Range<usize> = 16..20;
    /// The index of the word in which the kernel writes `launch << 8 | last tag` when it exits.
    pub const ENDED: usize = 32;

    /// The bit position of the 8-bit tag in each word of a command or of the mailbox.
    pub const TAG_SHIFT: u32 = 56;
    /// A flag in the length word: the payload is inline in the last four words of the command.
    pub const INLINE_TO_DEVICE: u64 = 1 << 55;
    /// A flag in the length word: the kernel returns the payload inline in the mailbox.
    pub const INLINE_TO_HOST: u64 = 1 << 54;
    /// A flag in the length word: the kernel keeps few loads in flight, because all messages are read from the same
    /// host memory.
    pub const SMALL_TILES: u64 = 1 << 53;
    /// A flag in the length word: the command updates the second completion counter instead of the first.
    pub const SECOND_COUNTER: u64 = 1 << 52;

    /// The longest inline payload, in bytes: four words, each with seven bytes and a tag.
    pub const MAX_INLINE_BYTES: usize = 28;

    /// Packs an inline payload into four words, and leaves the top byte of each zero for the tag.
    #[inline]
    pub fn pack_inline(bytes: [u8; MAX_INLINE_BYTES]) -> [u64; 4] {
        array::from_fn(|word| u64::from_le_bytes(array::from_fn(|at| if at < 7 { bytes[7 * word + at] } else { 0 })))
    }

    /// Unpacks an inline payload from four words, and ignores their tags.
    #[inline]
    pub fn unpack_inline(words: [u64; 4]) -> [u8; MAX_INLINE_BYTES] {
        array::from_fn(|at| words[at / 7].to_le_bytes()[at % 7])
    }
}

/// The number of bytes that are allocated for the kernel's `Doorbell` struct, and for its `Relay` struct.
pub const CONTROL_BYTES: usize = 512;
