//! Tests of how the programs end when a rank dies or hangs, a signal arrives, or a resource runs out.

mod aborted_runs;
mod child_failures;
mod child_timeouts;
mod interruptions;
mod random_signals;
mod resource_limits;
