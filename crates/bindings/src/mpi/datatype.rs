//! The MPI datatypes that the benchmarks use.

use std::ffi::c_int;

use ferrybench_memory::Element;
use serde::{Deserialize, Serialize};

use super::abi::{Handle, Handles};

/// The MPI datatype that is passed with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
#[allow(missing_docs)]
pub enum Datatype {
    #[strum(to_string = "MPI_CHAR")]
    Char,
    #[strum(to_string = "MPI_INT")]
    Int,
    #[strum(to_string = "MPI_FLOAT")]
    Float,
}

impl Datatype {
    /// Returns the size of one element, in bytes.
    pub fn bytes(self) -> usize {
        self.element().bytes()
    }

    /// Returns how the elements are represented.
    pub fn element(self) -> Element {
        match self {
            Self::Char => Element::Int8,
            Self::Int => Element::Int32,
            Self::Float => Element::Float32,
        }
    }

    /// Returns the maximum message size in bytes. The limit exists because MPI's element count is an `int`.
    pub fn max_message_bytes(self) -> usize {
        c_int::MAX as usize * self.bytes()
    }

    pub(super) fn handle(self, handles: &Handles) -> Handle {
        match self {
            Self::Char => handles.char,
            Self::Int => handles.int,
            Self::Float => handles.float,
        }
    }
}
