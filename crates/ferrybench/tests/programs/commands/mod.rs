//! Tests of the `ferry` subcommands other than the benchmarks.

mod baseline;
mod bundle;
mod conformance;
mod convert_compare_report;
mod doctor;
mod existing_output;
mod explain;
mod generate;
mod hardware;
mod labels;
mod limits;
mod links;
mod matrix;
mod suite;
mod textfile;
mod trend_fleet;
mod tune;
mod verify;
mod whole_node;

pub(crate) use self::bundle::KERNEL_LOG;
pub(crate) use self::trend_fleet::with_logs;
pub(crate) use self::verify::FIRST_ROUND_ONLY;
pub(crate) use self::whole_node::WHOLE_NODE;
