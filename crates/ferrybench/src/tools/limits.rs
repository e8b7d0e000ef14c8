//! `ferry limits`: measures the raw copy latency and bandwidth of this machine, without any transport. Each pair of
//! buffer locations runs in new processes, placed in the same way as a benchmark's ranks.

use std::ffi::OsString;
use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::time::Duration;

use ferrybench_harness::{BufferNum, HostMemory, Location, Site, Venue, floors};
use ferrybench_ranks::Group;
use ferrybench_results::record::Record;
use ferrybench_results::text;
use itertools::Itertools;

use super::seats::Seats;
use crate::company::Company;
use crate::failure::{Exit, Failure, note};
use crate::headcount::Headcount;
use crate::record_files::RecordFiles;
use crate::shells::Shells;
use crate::starter::Starter;
use crate::values::{self, DEFAULT_TIMEOUT, named};
use crate::{fresh, stdout};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// Measure only these pairs of buffer locations, as in DD,DH [default: all that this machine supports]
    #[arg(long, value_name = "PAIR,...", value_parser = values::plain_pairs)]
    buffers: Vec<Vec<[Location; 2]>>,
    #[command(flatten)]
    scope: Scope,
    /// Write the record with all sizes to FILE, for `ferry report`
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

/// The options of a raw copy measurement that are the same for every pair of buffer locations.
#[derive(clap::Args)]
pub(super) struct Scope {
    /// Message sizes in bytes, doubling from MIN to MAX
    #[arg(short, long, value_name = "[MIN:]MAX", default_value = "1:4M", value_parser = values::sizes)]
    pub(super) message_size: (usize, usize),
    /// Measure only with one buffer per window (single), or one per message (multiple) [default: both]
    #[arg(short, long, value_name = "KIND", ignore_case = true, value_parser = named::<BufferNum>())]
    pub(super) buffer_num: Option<BufferNum>,
    #[command(flatten)]
    pub(super) seats: Seats,
    /// Abort after this many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT.as_secs().to_string())]
    #[arg(value_parser = values::seconds)]
    pub(super) timeout: Duration,
}

/// Runs `ferry limits` as the supervisor or as one of its child runs, and returns the exit code.
pub(super) fn run(arguments: &Arguments) -> u8 {
    let (scope, asked, shells) = (&arguments.scope, arguments.buffers.concat(), &Shells::default());
    let pairs = if asked.is_empty() { Location::PAIRS.into() } else { asked.iter().copied().unique().collect_vec() };
    let own = [("the benchmark", Some("limits".into())), ("--buffers", Some(pairs.iter().map(name).join(",")))];
    let terms = own.into_iter().chain(scope.options()).map(|(name, value)| (name.into(), value)).collect();
    let company = Company { shells, timeout: scope.timeout, terms, size: Headcount::Pair, mpi: None };
    if fresh::is_this_run() {
        return company.take_part(|group| measure(group, scope, pairs[0]));
    }
    let command = |&pair: &usize| fresh::this_program(scope.words(pairs[pair]));
    company.start_runs(&command, |_, _| false, true, |starter| lead(arguments, &pairs, starter))
}

/// Starts a child run for each of `pairs` from rank 0, and prints and saves the results. An unsupported pair is an
/// error only if `--buffers` named it or if no pair is supported.
fn lead(arguments: &Arguments, pairs: &[[Location; 2]], starter: Starter) -> Result<(), Failure> {
    let (files, mut record, mut outcomes) =
        (RecordFiles::named(&arguments.json, &None)?, Record::new(Vec::new()), Vec::new());
    let mut lacking = Vec::new();
    for (number, pair) in pairs.iter().enumerate() {
        let ending = starter.run(number);
        outcomes.push(stdout::print_lines(ending.floors.iter().filter_map(|floor| floor.sheet())));
        record.floors.extend(ending.floors);
        match ending.failure {
            Some(failure) if failure.exit == Exit::Unavailable => lacking.push((name(pair), failure.text())),
            Some(failure) => {
                outcomes.push(Err(failure.of_part(&name(pair))));
                break;
            }
            None => {}
        }
    }
    let has_failed = outcomes.iter().any(Result::is_err);
    for (why, alike) in &lacking.iter().chunk_by(|(_, why)| text::plain_reason(why)) {
        let message = format!("no floors of {}: {why}", alike.map(|(pair, _)| pair).join(", "));
        if arguments.buffers.is_empty() && (has_failed || !record.floors.is_empty()) {
            note(&message);
        } else {
            outcomes.push(Err(Failure::new(Exit::Unavailable, message)));
        }
    }
    outcomes.extend((!record.floors.is_empty()).then(|| files.write_superseding(&record, !has_failed)));
    Failure::of_all(outcomes)
}

/// Measures the raw copy results of one pair of buffer locations in a child run. Collective.
fn measure(group: &Group, scope: &Scope, buffers: [Location; 2]) -> Result<(), Failure> {
    let files = (group.rank() == 0).then(RecordFiles::of_starter).transpose()?;
    let [gpus, cpus] = scope.seats.lists();
    let site = Site { buffers, host_memory: HostMemory::Pinned, gpus, cpus, require: Vec::new() };
    let measured = Venue::new(group, &site)
        .and_then(|venue| floors::measure(&ManuallyDrop::new(venue), &site, scope.message_size, scope.buffer_num))
        .inspect_err(|error| error.announce(group));
    let floor = measured.map_err(|error| Failure::from(&error))?.map_err(|wrong| Failure::new(Exit::Found, wrong))?;
    files.map_or(Ok(()), |files| files.write(&Record::of_floor(floor)))
}

fn name([first, second]: &[Location; 2]) -> String {
    format!("{first} {second}")
}

impl Scope {
    /// Returns the arguments of `ferry` that measure one pair of buffer locations.
    pub(super) fn words(&self, pair: [Location; 2]) -> Vec<OsString> {
        let options = self.options().chain([("buffers", Some(name(&pair)))]);
        ["limits".into()].into_iter().chain(fresh::words(options)).collect()
    }

    pub(super) fn options(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        let options = [
            ("message-size", Some(format!("{}:{}", self.message_size.0, self.message_size.1))),
            ("buffer-num", self.buffer_num.map(|kind| kind.to_string())),
            ("timeout", Some(self.timeout.as_secs_f64().to_string())),
        ];
        options.into_iter().chain(self.seats.options())
    }
}
