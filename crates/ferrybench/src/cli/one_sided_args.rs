//! The command-line options that only the one-sided benchmarks have.

use ferrybench_harness::{OneSidedOptions, Synchronization, synchronizations_of};
use ferrybench_record::Benchmark;
use ferrybench_transport::WindowCreation;
use itertools::Itertools;

use super::values::named;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct OneSidedArgs {
    /// How the MPI window is created; allocate becomes create unless both ranks have host buffers
    #[arg(short = 'w', long, value_name = "HOW", ignore_case = true, value_parser = named::<WindowCreation>())]
    win_options: Option<WindowCreation>,
    #[arg(short = 's', long, value_name = "HOW", ignore_case = true, value_parser = named::<Synchronization>())]
    sync_option: Option<Synchronization>,
}

impl OneSidedArgs {
    /// Returns the `option` `-w` or `-s`, with the default and the values that it has in `benchmark`.
    pub(crate) fn adapt(option: clap::Arg, benchmark: Benchmark) -> clap::Arg {
        let OneSidedOptions { creation, synchronization } = OneSidedOptions::default_for(benchmark);
        if option.get_id() == "win_options" {
            return option.default_value(creation.to_string());
        }
        let values = synchronizations_of(benchmark).iter().join(", ");
        let help = format!("How the operations are completed [default: {synchronization}] [possible values: {values}]");
        option.help(help).hide_possible_values(true)
    }

    /// Returns the options for `benchmark`. The error is a usage message.
    pub(crate) fn resolve(&self, benchmark: Benchmark) -> Result<OneSidedOptions, String> {
        let (defaults, values) = (OneSidedOptions::default_for(benchmark), synchronizations_of(benchmark));
        if let Some(other) = self.sync_option.filter(|given| !values.contains(given)) {
            return Err(format!("{benchmark} has no -s {other}; use {}", values.iter().join(" or ")));
        }
        Ok(OneSidedOptions {
            creation: self.win_options.unwrap_or(defaults.creation),
            synchronization: self.sync_option.unwrap_or(defaults.synchronization),
        })
    }
}
