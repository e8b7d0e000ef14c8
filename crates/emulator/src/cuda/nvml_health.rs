//! The emulated entry points of NVML for a GPU's identity, error counters and field values. They answer as an H100 does
//! under driver 580.95.
#![allow(unsafe_code, non_snake_case)]

use super::nvml::{INVALID_ARGUMENT, NOT_SUPPORTED, is_nvlink_up, number, require_initialized};
use crate::config::gpu::{GPU_CONFIG, gpu_uuid};
use crate::config::install::rising_count;
use crate::exports::{Out, require};

/// The fields for the replays, the recoveries and the CRC errors of one NVLink.
const FIELDS_NVLINK_ERRORS: [u32; 3] = [161, 162, 163];
/// The field for the speed of one link. Like an H100, the emulated GPU does not support the older field for all links.
const FIELD_NVLINK_SPEED: u32 = 164;
/// The fields for the times of slowdown, as drivers from 580.82 on number them.
const FIELDS_SLOWDOWN: [u32; 3] = [269, 270, 271];
/// The signalling rate of one NVLink of an H100, in MB/s.
const NVLINK_SIGNALLING_RATE: u32 = 26_562;
const TYPE_U32: u32 = 1;
const TYPE_U64: u32 = 3;
/// The reason for lower clocks that a healthy GPU has under load.
const REASON_POWER_CAP: u64 = 4;

/// Returns a serial number of 13 digits that differs between GPUs and nodes, and ends with the GPU's number.
fn serial(gpu: u32) -> String {
    let [_, node]: [u64; 2] = bytemuck::cast(gpu_uuid(gpu));
    format!("165{:08}{gpu:02}", node % 100_000_000)
}

/// Answers one `nvmlFieldValue_t`. The value type, the status and the value follow the field ID, the scope and two times.
fn answer_field(gpu: u32, field: &mut [u32; 10]) {
    let [id, link, ..] = *field;
    let answer = match id {
        FIELD_NVLINK_SPEED if is_nvlink_up(gpu, link) => [TYPE_U32, 0, NVLINK_SIGNALLING_RATE, 0],
        _ if FIELDS_NVLINK_ERRORS.contains(&id) && is_nvlink_up(gpu, link) => [TYPE_U64, 0, 0, 0],
        _ if FIELDS_SLOWDOWN.contains(&id) => [TYPE_U64, 0, 0, 0],
        _ => [0, NOT_SUPPORTED, 0, 0],
    };
    field[6..].copy_from_slice(&answer);
}

export! {
    precondition: require_initialized();
    fn nvmlSystemGetDriverVersion(text: Out<u8>, room: i32) { text.put_text(room, "580.95.05") }
    fn nvmlDeviceGetSerial(gpu: usize, text: Out<u8>, room: i32) { text.put_text(room, &serial(number(gpu))) }
    fn nvmlDeviceGetBoardPartNumber(_gpu: usize, text: Out<u8>, room: i32) { text.put_text(room, "692-2G520-0200-000") }
    fn nvmlDeviceGetVbiosVersion(_gpu: usize, text: Out<u8>, room: i32) { text.put_text(room, "96.00.74.00.01") }
    fn nvmlDeviceGetTemperature(_gpu: usize, _sensor: u32, celsius: Out<u32>) { celsius.put(35) }
    fn nvmlDeviceGetCurrentClocksThrottleReasons(_gpu: usize, reasons: Out<u64>) { reasons.put(REASON_POWER_CAP) }
    fn nvmlDeviceGetEccMode(_gpu: usize, current: Out<u32>, pending: Out<u32>) { current.put(1).and(pending.put(1)) }
    // The GPU has corrected three errors in its life, and none since the driver was loaded.
    fn nvmlDeviceGetTotalEccErrors(_gpu: usize, is_uncorrected: u32, is_aggregate: u32, count: Out<u64>) {
        count.put(if (is_uncorrected, is_aggregate) == (0, 1) { 3 } else { 0 })
    }
    fn nvmlDeviceGetRemappedRows(_gpu: usize, correctable: Out<u32>, uncorrectable: Out<u32>, pending: Out<u32>, failed: Out<u32>) {
        correctable.put(1).and(uncorrectable.put(0)).and(pending.put(0)).and(failed.put(0))
    }
    fn nvmlDeviceGetPcieReplayCounter(gpu: usize, count: Out<u32>) {
        count.put(if GPU_CONFIG.faults.rising_errors == Some(number(gpu)) { rising_count("pcie-replays") } else { 0 })
    }
    fn nvmlDeviceGetFieldValues(gpu: usize, count: i32, fields: *mut [u32; 10]) {
        require(count > 0, INVALID_ARGUMENT)?;
        // SAFETY: the caller passed a pointer to `count` values.
        let fields = unsafe { std::slice::from_raw_parts_mut(fields, count as usize) };
        fields.iter_mut().for_each(|field| answer_field(number(gpu), field));
        Ok(())
    }
}
