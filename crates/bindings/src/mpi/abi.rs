//! The three ABIs that an MPI library may have, how they are told apart, and the predefined handles of each.

use std::ffi::{c_int, c_void};

use libloading::os::unix;

/// An MPI handle: a positive `int` in MPICH's ABI and a pointer in the others. Each is passed in one register or stack
/// slot.
pub(super) type Handle = usize;
/// Storage that is large enough for the `MPI_Status` of every ABI.
pub(super) type Status = [u64; 4];

/// Names in the version string that identify a library with MPICH's ABI.
const MPICH_FAMILY: [&str; 3] = ["MPICH", "MVAPICH", "Intel(R) MPI"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Abi {
    OpenMpi,
    Mpich,
    /// Version 1 of the standard ABI, which MPI 5.0 defines.
    Standard,
}

/// The predefined handles and sizes that a C program would get from `mpi.h`.
#[derive(Clone, Copy)]
pub(super) struct Handles {
    pub(super) world: Handle,
    pub(super) errors_return: Handle,
    pub(super) char: Handle,
    pub(super) int: Handle,
    pub(super) float: Handle,
    pub(super) sum: Handle,
    pub(super) info_null: Handle,
    pub(super) lock_shared: c_int,
    pub(super) lock_exclusive: c_int,
    /// The error classes with which a library declines a call: `MPI_ERR_TYPE`, `MPI_ERR_OP` and
    /// `MPI_ERR_UNSUPPORTED_OPERATION`.
    pub(super) unsupported_classes: [c_int; 3],
    /// The address that stands for `MPI_IN_PLACE`.
    pub(super) in_place: usize,
    /// The size of a handle, such as an `MPI_Request`, in bytes.
    pub(super) handle_bytes: usize,
}

impl Handles {
    /// Returns storage that holds a C array of `count` copies of `handle`.
    pub(super) fn array_of(&self, handle: Handle, count: usize) -> Vec<Handle> {
        vec![if self.handle_bytes == size_of::<Handle>() { handle } else { handle << c_int::BITS | handle }; count]
    }
}

impl Abi {
    /// Identifies the ABI of the loaded library from its file name, its version string, and the major version from
    /// `MPI_Abi_get_version`, which is -1 or absent in a library that has its implementation's own ABI.
    ///
    /// That version decides first, because a library with the standard ABI still has MPICH's version string, or still
    /// exports the symbols of Open MPI's handles.
    pub(super) fn identify(file_name: &str, banner: &str, standard_version: Option<c_int>) -> Result<Self, String> {
        match standard_version {
            Some(1) => Ok(Self::Standard),
            Some(major @ 2..) => Err(format!("has version {major} of the standard ABI, and only version 1 is known")),
            // MPICH 4.3 has such a library, in which `MPI_ERRORS_RETURN` has the value of `MPI_ERRORS_ABORT`.
            _ if file_name.starts_with("libmpi_abi") => {
                Err("has a draft of the standard ABI, whose handles differ from those of MPI 5.0".into())
            }
            _ if Self::OpenMpi.handles().is_ok() => Ok(Self::OpenMpi),
            _ if MPICH_FAMILY.iter().any(|name| banner.contains(name)) => Ok(Self::Mpich),
            _ => Err("has neither Open MPI's ABI nor MPICH's, nor the standard ABI of MPI 5".into()),
        }
    }

    /// Returns the predefined handles. Each row of the table has the symbol whose address is the handle in Open MPI,
    /// then the value in MPICH, and then the value in the standard ABI.
    pub(super) fn handles(self) -> Result<Handles, String> {
        let handle = |open_mpi: &str, mpich: Handle, standard: Handle| match self {
            Self::OpenMpi => address_of(open_mpi).ok_or_else(|| format!("lacks {open_mpi}")),
            Self::Mpich => Ok(mpich),
            Self::Standard => Ok(standard),
        };
        let constant = |open_mpi: c_int, mpich: c_int, standard: c_int| match self {
            Self::OpenMpi => open_mpi,
            Self::Mpich => mpich,
            Self::Standard => standard,
        };
        Ok(Handles {
            world: handle("ompi_mpi_comm_world", 0x4400_0000, 0x101)?,
            errors_return: handle("ompi_mpi_errors_return", 0x5400_0001, 0x143)?,
            char: handle("ompi_mpi_char", 0x4c00_0101, 0x243)?,
            int: handle("ompi_mpi_int", 0x4c00_0405, 0x209)?,
            float: handle("ompi_mpi_float", 0x4c00_040a, 0x210)?,
            sum: handle("ompi_mpi_op_sum", 0x5800_0003, 0x21)?,
            info_null: handle("ompi_mpi_info_null", 0x1c00_0000, 0x130)?,
            lock_shared: constant(2, 235, 302),
            lock_exclusive: constant(1, 234, 301),
            unsupported_classes: [3, constant(10, 9, 10), constant(52, 44, 55)],
            in_place: if self == Self::Mpich { usize::MAX } else { 1 },
            handle_bytes: if self == Self::Mpich { size_of::<c_int>() } else { size_of::<Handle>() },
        })
    }
}

/// Returns the address of a symbol in the global scope.
pub(super) fn address_of(symbol: &str) -> Option<Handle> {
    // SAFETY: the address is never dereferenced here. It is only passed back to the library.
    Some(*unsafe { unix::Library::this().get::<*const c_void>(symbol) }.ok()? as Handle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_abi_is_identified_by_its_version_and_not_by_a_name() {
        let identify = |file_name, version| Abi::identify(file_name, "MPICH Version: 5.0.2", version);
        assert_eq!(identify("libwrapper.so", Some(1)), Ok(Abi::Standard));
        assert_eq!([Some(-1), None].map(|version| identify("libmpi.so.12", version)), [Ok(Abi::Mpich), Ok(Abi::Mpich)]);
        assert!(identify("libmpi_abi.so.0.0.0", None).unwrap_err().contains("a draft of the standard ABI"));
        assert!(identify("libmpi_abi.so.2.0.0", Some(2)).unwrap_err().contains("version 2 of the standard ABI"));
        assert!(Abi::identify("libmpi.so", "Another MPI", Some(-1)).unwrap_err().contains("has neither"));
    }
}
