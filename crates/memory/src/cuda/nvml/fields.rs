//! Reads the NVML field values whose scope is one NVLink. It calls NVML directly, because `nvml_wrapper` cannot set a
//! scope.

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::FieldValueSample;
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

/// Returns the sum of a field's values on these links. Fails unless every link reports it.
pub(super) fn sum_over_links(device: &Device, field: u32, links: &[u32]) -> Result<u64, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    // SAFETY: zeroes are a valid value of the type.
    let request = |&link| nvmlFieldValue_t { fieldId: field, scopeId: link, ..unsafe { std::mem::zeroed() } };
    let mut samples: Vec<_> = links.iter().map(request).collect();
    // SAFETY: the handle is live, and the pointer refers to as many values as the call is told.
    nvml_try(unsafe { call(device.handle(), samples.len() as i32, samples.as_mut_ptr()) })?;
    samples.into_iter().try_fold(0, |sum: u64, sample| Ok(sum.saturating_add(count(sample.try_into()?)?)))
}

/// Returns the value of a field that is a count.
pub(super) fn count(sample: FieldValueSample) -> Result<u64, NvmlError> {
    Ok(match sample.value? {
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value,
        SampleValue::I64(value) => value.max(0) as u64,
        SampleValue::F64(value) => value as u64,
    })
}
