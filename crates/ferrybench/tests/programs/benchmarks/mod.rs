//! Tests of the benchmark programs: their tables, result files, options, placement and data validation.

mod multi_pair;
mod notes;
mod osu_names;
mod placement;
mod repeats;
mod result_files;
mod table;
mod touch;
mod usage;
mod validation;
