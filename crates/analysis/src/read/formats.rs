//! The registry of input formats. A new format is a module that defines a [`Format`], and a line in [`FORMATS`].

use super::format::Format;
use super::{csv, osu, record};

/// Every input format. Earlier entries are asked first. OSU comes last because it also accepts rows without a title,
/// and would otherwise take another tool's rows for its own.
pub(super) const FORMATS: &[Format] =
    &[Format::WholeFile(record::FORMAT), Format::WholeFile(csv::FORMAT), Format::Lines(osu::FORMAT)];
