//! Reads the CPU model and the versions of the kernel and the GPU driver.

use serde::{Deserialize, Serialize};

use crate::{field_value, read_trimmed};

/// The processor and the system software of a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The kernel release, as `uname -r` prints it.
    pub kernel: String,
    /// The CPU architecture, as `uname -m` prints it.
    pub architecture: String,
    /// The CPU's model name or, on Arm, its implementer and part numbers.
    pub cpu_model: Option<String>,
    /// The version of NVIDIA's kernel module.
    pub gpu_driver: Option<String>,
}

impl Machine {
    /// Describes the node on which this process runs.
    pub fn local() -> Self {
        let names = rustix::system::uname();
        Self {
            kernel: names.release().to_string_lossy().into(),
            architecture: names.machine().to_string_lossy().into(),
            cpu_model: read_trimmed("/proc/cpuinfo").and_then(|text| cpu_model(&text)),
            gpu_driver: read_trimmed("/proc/driver/nvidia/version")
                .and_then(|text| driver_version(&text).map(Into::into)),
        }
    }
}

fn cpu_model(cpuinfo: &str) -> Option<String> {
    let field = |name| field_value(cpuinfo, name);
    let of_arm = || Some(format!("implementer {}, part {}", field("CPU implementer")?, field("CPU part")?));
    field("model name").map(Into::into).or_else(of_arm)
}

/// Extracts the version from `/proc/driver/nvidia/version`, whose wording differs between the open and the proprietary
/// kernel module.
fn driver_version(banner: &str) -> Option<&str> {
    let is_version = |word: &&str| word.contains('.') && word.chars().all(|c| c == '.' || c.is_ascii_digit());
    field_value(banner, "NVRM version")?.split_whitespace().find(is_version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arm_cpu_is_named_by_implementer_and_part() {
        let cpuinfo = "processor\t: 0\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd4f\n";
        assert_eq!(cpu_model(cpuinfo).unwrap(), "implementer 0x41, part 0xd4f");
    }

    #[test]
    fn finds_the_driver_version_in_both_banners() {
        let open =
            "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.1.04  Release Build\nGCC version: 12.2";
        let closed = "NVRM version: NVIDIA UNIX aarch64 Kernel Module  535.54  Tue Jun  6 22:20:39 UTC 2023";
        assert_eq!([open, closed, ""].map(driver_version), [Some("580.1.04"), Some("535.54"), None]);
    }
}
