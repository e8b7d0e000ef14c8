//! Loads and launches the CUDA kernels. They are embedded as PTX, which `scripts/packaging/build-ptx` generates.

use std::ffi::{CStr, CString};
use std::marker::PhantomData;
use std::ptr;

use bytemuck::Pod;
use cudarc::driver::sys::{CUfunction, CUmodule, CUstream};

use super::abi::contents::ContentsArgs;
use super::abi::exchange::ExchangeArgs;
use super::abi::{HandleArgs, PatternArgs, ResidentArgs, TouchArgs, doorbell};
use crate::error::Result;

const CONTENTS_PTX: &str = include_str!("../../kernels/contents.ptx");
const COPY_PTX: &str = include_str!("../../kernels/copy.ptx");
const EXCHANGE_PTX: &str = include_str!("../../kernels/exchange.ptx");
const PATTERN_PTX: &str = include_str!("../../kernels/pattern.ptx");
const TOUCH_PTX: &str = include_str!("../../kernels/touch.ptx");

/// The number of threads in a block that copy, fill or check. It is small enough that an SM that runs a block of the
/// persistent copy kernel for each direction still has registers and threads left for other kernels.
pub(crate) const THREADS_PER_BLOCK: usize = 256;

/// A loaded kernel whose only parameter is one `Args`, passed by value.
pub(crate) struct Kernel<Args> {
    function: CUfunction,
    threads: usize,
    args: PhantomData<Args>,
}

pub(crate) struct Kernels {
    pub(crate) persistent_copy: Kernel<ResidentArgs>,
    pub(crate) fill: Kernel<PatternArgs>,
    pub(crate) check: Kernel<PatternArgs>,
    pub(crate) touch: Kernel<TouchArgs>,
    pub(crate) access_messages: Kernel<HandleArgs>,
}

impl Kernels {
    /// Loads every kernel at once, because loading one later would block until a running persistent kernel exits.
    pub(super) fn load() -> Result<Self> {
        let (copy, pattern, touch) = (module(COPY_PTX)?, module(PATTERN_PTX)?, module(TOUCH_PTX)?);
        // The persistent kernel has one more warp for each copy of the command that it polls.
        let threads = THREADS_PER_BLOCK + 32 * doorbell::COMMAND_COPIES.len();
        Ok(Self {
            persistent_copy: Kernel { threads, ..Kernel::find(copy, c"ferry_resident")? },
            fill: Kernel::find(pattern, c"ferry_fill")?,
            check: Kernel::find(pattern, c"ferry_check")?,
            touch: Kernel::find(touch, c"ferry_touch")?,
            access_messages: Kernel::find(touch, c"ferry_handle")?,
        })
    }
}

/// The kernels of the collective and one-sided benchmarks, which other runs do not load.
pub(crate) struct ContentsModule {
    pub(crate) fill: Kernel<ContentsArgs>,
    pub(crate) check: Kernel<ContentsArgs>,
    pub(crate) spin: Kernel<u64>,
}

impl ContentsModule {
    pub(crate) fn load() -> Result<Self> {
        let module = module(CONTENTS_PTX)?;
        Ok(Self {
            fill: Kernel::find(module, c"ferry_fill_contents")?,
            check: Kernel::find(module, c"ferry_check_contents")?,
            spin: Kernel::find(module, c"ferry_spin")?,
        })
    }
}

/// Loads the kernels of the GPU-initiated benchmarks: the one that does not validate, and the one that does. Other runs
/// do without them, because the driver takes long to compile them if they are not in its cache.
pub(crate) fn load_exchange_kernels() -> Result<[Kernel<ExchangeArgs>; 2]> {
    let exchange = module(EXCHANGE_PTX)?;
    Ok([Kernel::find(exchange, c"ferry_exchange")?, Kernel::find(exchange, c"ferry_exchange_checked")?])
}

fn module(ptx: &str) -> Result<CUmodule> {
    let ptx = CString::new(ptx).expect("PTX is text");
    let mut module = ptr::null_mut();
    // SAFETY: the image is a C string. The module lives as long as the context.
    unsafe { cu!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))? };
    Ok(module)
}

impl<Args: Pod> Kernel<Args> {
    fn find(module: CUmodule, name: &CStr) -> Result<Self> {
        let mut function = ptr::null_mut();
        // SAFETY: the module is loaded, and the name is a C string.
        unsafe { cu!(cuModuleGetFunction(&mut function, module, name.as_ptr()))? };
        Ok(Self { function, threads: THREADS_PER_BLOCK, args: PhantomData })
    }

    /// Enqueues the kernel on `stream` with a grid of the given dimensions.
    ///
    /// # Safety
    /// The stream must be live, and the GPU must be able to access every range that `args` refers to.
    pub(crate) unsafe fn launch(&self, stream: CUstream, grid: [usize; 3], mut args: Args) -> Result<()> {
        let mut parameters = [(&raw mut args).cast()];
        let ([x, y, z], threads, none) = (grid.map(|blocks| blocks as u32), self.threads as u32, ptr::null_mut());
        // SAFETY: `Args` is the kernel's one parameter, which the driver copies before it returns.
        unsafe { cu!(cuLaunchKernel(self.function, x, y, z, threads, 1, 1, 0, stream, parameters.as_mut_ptr(), none)) }
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn the_ptx_comes_from_the_current_sources() {
        let sources = [
            include_str!("../../kernels/contents.cu"),
            include_str!("../../kernels/copy.cu"),
            include_str!("../../kernels/exchange.cu"),
            include_str!("../../kernels/pattern.cu"),
            include_str!("../../kernels/touch.cu"),
        ];
        let headers = concat!(
            include_str!("../../kernels/iteration.cuh"),
            include_str!("../../kernels/pattern.cuh"),
            include_str!("../../kernels/signals.cuh"),
            include_str!("../../kernels/tiles.cuh")
        );
        for (source, ptx) in sources.into_iter().zip([CONTENTS_PTX, COPY_PTX, EXCHANGE_PTX, PATTERN_PTX, TOUCH_PTX]) {
            let hash: String =
                Sha256::digest([source, headers].concat()).iter().map(|byte| format!("{byte:02x}")).collect();
            assert!(ptx.lines().next().unwrap().ends_with(&hash), "run scripts/packaging/build-ptx");
            assert!(ptx.contains("\n.version 8.0\n.target sm_70\n"), "an older driver would refuse this");
        }
    }

    /// The copy kernel's blocks count their arrivals with a relaxed atomic. In the PTX memory model, that needs a fence
    /// before it to release, and one after it to acquire.
    #[test]
    fn the_arrival_count_has_a_fence_on_each_side() {
        let is_ordered = |line: &&str| ["fence.", "atom.", "st."].iter().any(|opcode| line.starts_with(opcode));
        let ordered: Vec<_> = COPY_PTX.lines().map(str::trim).filter(is_ordered).collect();
        let counts: Vec<_> = ordered.windows(4).filter(|four| four[1].starts_with("atom.global.inc")).collect();
        // The store between the count and the second fence goes to the relay, and tells the host nothing.
        let [[before, _, _, after]] = counts[..] else { panic!("expected one arrival count: {counts:?}") };
        assert!(before.starts_with("fence.acq_rel."), "{before}");
        assert_eq!(*after, "fence.acq_rel.sys;");
    }

    /// One GPU cannot show that a signal is ordered for a peer across NVLink or PCIe. That needs system scope.
    #[test]
    fn gpu_initiated_signals_are_released_and_acquired_at_system_scope() {
        for kernel in EXCHANGE_PTX.split(".entry ").skip(1) {
            let opcodes = || kernel.lines().filter_map(|line| line.split_whitespace().next());
            let is_scoped =
                |opcode: &&str| ["acquire", "release", "relaxed"].iter().any(|order| opcode.contains(order));
            assert!(opcodes().filter(is_scoped).all(|opcode| opcode.contains(".sys.")));
            // The barrier has one store and one load. The puts must have the others.
            for needed in ["st.release.sys.u64", "red.release.sys.add.u64", "ld.acquire.sys.u64"] {
                assert!(opcodes().filter(|&opcode| opcode == needed).count() >= 2, "{needed}");
            }
        }
    }

    #[test]
    fn kernel_parameter_sizes_match_the_rust_structs() {
        for (ptx, kernel, size) in [
            (TOUCH_PTX, "ferry_handle", size_of::<HandleArgs>()),
            (CONTENTS_PTX, "ferry_fill_contents", size_of::<ContentsArgs>()),
            (CONTENTS_PTX, "ferry_check_contents", size_of::<ContentsArgs>()),
            (COPY_PTX, "ferry_resident", size_of::<ResidentArgs>()),
            (EXCHANGE_PTX, "ferry_exchange", size_of::<ExchangeArgs>()),
            (EXCHANGE_PTX, "ferry_exchange_checked", size_of::<ExchangeArgs>()),
            (PATTERN_PTX, "ferry_fill", size_of::<PatternArgs>()),
            (PATTERN_PTX, "ferry_check", size_of::<PatternArgs>()),
            (TOUCH_PTX, "ferry_touch", size_of::<TouchArgs>()),
        ] {
            assert!(ptx.contains(&format!("{kernel}_param_0[{size}]")), "{kernel} does not take {size} bytes");
        }
    }
}
