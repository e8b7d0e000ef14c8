//! Converts the damage that a collective or one-sided call has left into the form that the record stores.

use ferrybench_record::{BufferRole, Mismatch};
use ferrybench_validate::{Damage, GuardedBuffer};

/// Describes the `damage` in a `buffer` of `rank`, at the message size `size`.
pub(crate) fn from_damage(
    damage: Damage,
    buffer: &GuardedBuffer,
    role: BufferRole,
    rank: usize,
    size: usize,
    stage: String,
) -> Mismatch {
    Mismatch {
        rank,
        sender: damage.sender,
        buffer: Some(role),
        size,
        stage,
        message: buffer.after.call,
        message_bytes: buffer.before.len,
        offset: damage.offset,
        extent: damage.extent as u64,
        bad_bytes: damage.bad_bytes as u64,
        expected: hex(&damage.expected),
        actual: hex(&damage.actual),
        kind: damage.kind.to_string(),
        evidence: damage.evidence,
    }
}

/// Formats bytes as two hexadecimal digits each.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
