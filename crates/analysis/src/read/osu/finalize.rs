//! Finalizes the tables after a whole log has been read: matches each table with the command that printed it, copies
//! the command's settings into it, and marks runs that aborted or printed nothing.
//!
//! A command is a [`LoggedCommand`], so variables called `run` refer to commands. The settings are stored in a table as
//! facts, which are metadata strings such as the host, the datatype and the launcher's options.

use ferrybench_record::text::{sanitize, sanitize_untruncated};
use itertools::Itertools;

use super::command::{BenchmarkCommand, DEFAULT_MAX_SIZE};
use super::context::{CrashMessage, LogContext, LoggedCommand, TableContext};
use super::shell::Repetition;
use super::syntax::Title;
use super::table_builder::TableBuilder;
use crate::read::format::LoggedTable;
use crate::read::{FileSink, ReadErrorKind, ReadResult};
use crate::table::{Fact, Problem, ResultTable, RunStatus};

/// The maximum total size, in bytes, of the facts of all commands and tables in one log.
const MAX_FACT_BYTES: usize = 256 << 20;

/// Where a table was in its log, and what the surrounding lines said about it.
pub(super) struct TableOrigin {
    /// The number of the table's first line.
    pub(super) start_line: usize,
    pub(super) table_context: TableContext,
    pub(super) is_ferrybench: bool,
    /// Whether the table names no buffers, and its title shows that OSU did not use a GPU.
    pub(super) host_only: bool,
    /// For an untitled table, the buffers of the earlier table of the same benchmark.
    pub(super) inherited_buffers: Option<String>,
}

/// Fails if `bytes` exceeds [`MAX_FACT_BYTES`]. A few lines of a log can be copied into many tables, so the file size
/// alone does not bound memory use.
pub(super) fn check_fact_bytes(bytes: usize) -> ReadResult {
    let why = || format!("the settings of its runs exceed the limit of {} MiB", MAX_FACT_BYTES >> 20);
    if bytes > MAX_FACT_BYTES { Err(ReadErrorKind::Invalid(why())) } else { Ok(()) }
}

/// The command that printed a table.
#[derive(Clone, Copy)]
struct CommandMatch {
    /// The index of the command among those of the log.
    run: usize,
    /// The iteration of the loop around the command, counted from 1.
    iteration: usize,
}

/// Completes the tables of a log from its commands and crash messages. A command that crashed without printing a table
/// gets an empty, incomplete one.
pub(super) fn finalize_tables(
    sink: &FileSink,
    mut tables: Vec<(TableOrigin, ResultTable)>,
    context: LogContext,
) -> ReadResult<Vec<LoggedTable>> {
    tables.sort_by_key(|(origin, _)| (origin.start_line, origin.table_context.sequence));
    let (mut fact_bytes, runs, mut early_crash) = (context.fact_bytes(), context.runs, context.early_crash);
    let matches = match_tables_to_commands(&tables, &runs, sink);
    let mut has_table = vec![false; runs.len()];
    let mut kept = Vec::with_capacity(tables.len());
    while let Some((origin, mut table)) = tables.pop() {
        let matched = matches[tables.len()].filter(|matched| is_consistent(&runs[matched.run], &origin, &table));
        let run = matched.map(|matched| &runs[matched.run]);
        if let Some(matched) = matched {
            has_table[matched.run] = true;
        }
        if run.is_some_and(|run| run.command.is_help_or_version) && table.points.is_empty() {
            continue;
        }
        // Standard error may be printed before buffered standard output, so a crash message can precede all tables. A
        // crash ends the job, so it belongs to the last table, which this loop visits first.
        let earlier_crash = run.map_or(early_crash.take(), |run| run.crash.clone());
        early_crash = None;
        mark_if_incomplete(&mut table, &origin, run, earlier_crash, sink);
        add_context_facts(&mut table, &origin, run.zip(matched.map(|matched| matched.iteration)), sink);
        fact_bytes += table.facts.values().map(String::len).sum::<usize>();
        check_fact_bytes(fact_bytes)?;
        kept.push(LoggedTable { start_line: origin.start_line, table });
    }
    kept.reverse();
    for (run, has_table) in runs.iter().zip(has_table) {
        // A command in the listing of a script may never have run, so it is not expected to have a table.
        if !has_table && !run.in_script && !run.command.is_help_or_version {
            kept.extend(table_for_crashed_command(run, sink));
        }
    }
    Ok(kept)
}

/// Returns, for each table, the command that printed it.
///
/// A log is a sequence of batches, each of some commands followed by some tables. Matches stay within a batch.
fn match_tables_to_commands(
    tables: &[(TableOrigin, ResultTable)],
    runs: &[LoggedCommand],
    sink: &FileSink,
) -> Vec<Option<CommandMatch>> {
    let mut matches = vec![None; tables.len()];
    let runs_before = |table: &usize| runs.partition_point(|run| run.line <= tables[*table].0.start_line);
    let mut first_run = 0;
    for (end, batch) in &(0..tables.len()).chunk_by(runs_before) {
        let batch = batch.collect_vec();
        let labels = batch.iter().map(|&table| &tables[table].0.table_context.host_label).counts();
        // A prefix such as `node1:` before a command is taken for a host name only if a table has it too. This rules
        // out prefixes such as `Running:`.
        let label_of = |run: &LoggedCommand| run.host_label.clone().filter(|_| labels.contains_key(&run.host_label));
        let commands = (first_run..end).into_group_map_by(|&run| (runs[run].benchmark, label_of(&runs[run])));
        let similar_tables = batch.iter().copied().into_group_map_by(|&index| {
            let (origin, table) = &tables[index];
            let host = origin.table_context.host_label.clone();
            (table.subject.benchmark, host, table.fact(Fact::Datatype), table.fact(Fact::Label))
        });
        for ((benchmark, label, ..), similar_tables) in similar_tables.into_iter().sorted_by_key(|(_, all)| all[0]) {
            let Some(candidates) = commands.get(&(benchmark, label)).or_else(|| commands.get(&(benchmark, None)))
            else {
                continue;
            };
            let Some(chosen) = choose_commands(candidates, similar_tables.len(), runs) else {
                let line = tables[similar_tables[0]].0.start_line;
                sink.notes.add(format!("cannot tell which command printed the table at line {line}, so none is used"));
                continue;
            };
            let in_loop = chosen.iter().all(|&run| runs[run].repetition != Repetition::Once);
            let printed_by = chosen.iter().cycle().take(if in_loop { similar_tables.len() } else { chosen.len() });
            for (position, (table, &run)) in similar_tables.into_iter().zip(printed_by).enumerate() {
                matches[table] = Some(CommandMatch { run, iteration: position / chosen.len() + 1 });
            }
        }
        first_run = end;
    }
    matches
}

/// Chooses the commands that printed a sequence of consecutive tables. `candidates` are indices in `runs` of commands
/// of one benchmark, and `tables` is the number of tables. Returns `None` if the choice is ambiguous.
fn choose_commands(candidates: &[usize], tables: usize, runs: &[LoggedCommand]) -> Option<Vec<usize>> {
    const MAX_CANDIDATES: usize = 1024;
    let candidates = &candidates[candidates.len().saturating_sub(MAX_CANDIDATES.max(tables))..];
    let not_crashed = candidates.iter().copied().filter(|&run| runs[run].crash.is_none()).collect_vec();
    let (&last, in_loop) = (candidates.last()?, candidates.iter().all(|&run| runs[run].repetition != Repetition::Once));
    let settings = |run: usize| (&runs[run].command.facts, &runs[run].command.buffers);
    let is_like_last = |&run: &usize| settings(run) == settings(last);
    if candidates.len() == tables || (in_loop && tables.is_multiple_of(candidates.len())) {
        Some(candidates.into())
    } else if tables == 1 && !runs[last].in_script {
        Some(vec![last])
    } else if not_crashed.len() == tables {
        Some(not_crashed)
    } else {
        candidates.iter().all(is_like_last).then(|| candidates[candidates.len().saturating_sub(tables)..].into())
    }
}

/// Returns false if the table's buffers or program show that this command cannot have printed it.
fn is_consistent(run: &LoggedCommand, origin: &TableOrigin, table: &ResultTable) -> bool {
    let both_known = !origin.host_only && table.buffers.is_some() && run.command.buffers.is_some();
    (!both_known || table.buffers == run.command.buffers) && (origin.is_ferrybench || !run.command.is_ferrybench)
}

/// Marks a table as incomplete if it has no rows, or if its run crashed before the largest size. A crash after the
/// largest size only adds a note.
fn mark_if_incomplete(
    table: &mut ResultTable,
    origin: &TableOrigin,
    run: Option<&LoggedCommand>,
    earlier_crash: Option<CrashMessage>,
    sink: &FileSink,
) {
    let (last, start_line) = (table.points.last(), origin.start_line);
    let is_short = match (table.status, last, run.and_then(|run| run.command.max_size)) {
        (_, None, _) | (Some(RunStatus::Incomplete), ..) => true,
        (Some(_), ..) => false,
        (None, Some(last), Some(max_size)) => last.size <= max_size / 2,
        (None, Some(last), None) => last.size != DEFAULT_MAX_SIZE,
    };
    // OSU exits at a row that fails validation, and the launcher reports the exit code. That is not a crash.
    let has_failed = last.is_some_and(|last| last.failed());
    let crash = origin.table_context.crash.clone().or(earlier_crash.filter(|_| is_short)).filter(|_| !has_failed);
    let problem = match (crash, last) {
        (Some(CrashMessage { line, quote }), Some(_)) if !is_short => {
            return sink
                .notes
                .add(format!("the table at line {start_line} is complete, but line {line} says: {quote}"));
        }
        (Some(crash), Some(last)) => format!("after the row of {} B, {}", last.size, crash.citation()),
        (Some(crash), None) => format!("before the first row, {}", crash.citation()),
        (None, None) => format!("the table at line {start_line} has no rows"),
        (None, Some(_)) => return,
    };
    if last.is_none() {
        sink.notes.add(format!("the table at line {start_line} has no rows"));
    }
    mark_incomplete(table, &problem);
}

/// Records why a run is incomplete. A run that is marked as emulated or fault-injected keeps that status.
fn mark_incomplete(table: &mut ResultTable, problem: &str) {
    table.status = table.status.max(Some(RunStatus::Incomplete));
    table.problems.push(Problem::Aborted(sanitize(problem)));
}

/// Adds the facts that are not in the table itself, but in its command, its line prefixes or the exported variables.
fn add_context_facts(
    table: &mut ResultTable,
    origin: &TableOrigin,
    run: Option<(&LoggedCommand, usize)>,
    sink: &FileSink,
) {
    let TableContext { host_label: label, exported_variables: exported, network_warning, .. } = &origin.table_context;
    table.network_warning.clone_from(network_warning);
    if let Some((run, iteration)) = run.filter(|_| !origin.is_ferrybench) {
        let BenchmarkCommand { buffers, accelerator, facts, .. } = &run.command;
        if let Some(requested) = buffers.as_ref().filter(|_| origin.host_only && table.buffers != *buffers) {
            sink.notes.add(format!(
                "line {} asks for {requested}, but the title at line {} names no accelerator, so OSU used host buffers",
                run.line, origin.start_line
            ));
        }
        // A command without buffer arguments means host buffers. But a title with a suffix such as `-CUDA` needs buffer
        // arguments or `-d`, so a command with neither was quoted incompletely, and its buffers are unknown.
        let is_on_host = run.command.has_default_buffers() && (table.accelerator.is_none() || accelerator.is_some());
        table.buffers = table.buffers.take().or(buffers.clone()).or(is_on_host.then(|| "H H".into()));
        table.accelerator = table.accelerator.or(*accelerator);
        table.topology.node_count = run.command.node_count;
        // The table's own facts take precedence. The exception is `Checked` in a table without rows: it is derived from
        // the rows, so only the command's `-c` can tell.
        for (&fact, text) in facts {
            let applies =
                if fact == Fact::Checked { table.points.is_empty() } else { !table.facts.contains_key(&fact) };
            if applies {
                table.facts.insert(fact, text.clone());
            }
        }
        if run.repetition == Repetition::Varied {
            table.facts.entry(Fact::Label).or_insert(format!("pass {iteration} of a loop"));
        }
    }
    table.buffers = table.buffers.take().or(origin.inherited_buffers.clone());
    let exported = exported.as_deref().filter(|_| !origin.is_ferrybench).map(|text| (Fact::MpiVariables, text));
    for (fact, text) in label.as_deref().map(|host| (Fact::Host, host)).into_iter().chain(exported) {
        table.facts.entry(fact).or_insert_with(|| sanitize_untruncated(text));
    }
}

/// Returns an empty, incomplete table for a command that crashed before it printed a title, or `None` if it did not
/// crash.
fn table_for_crashed_command(run: &LoggedCommand, sink: &FileSink) -> Option<LoggedTable> {
    let problem = format!("the command at line {} printed no table; {}", run.line, run.crash.as_ref()?.citation());
    let title = (!run.command.is_ferrybench).then(|| Title::synthetic_osu(run.benchmark));
    let mut table = TableBuilder::new(title, run.line).finish(&sink.source, run.benchmark);
    table.buffers = run.command.buffers.clone().or(run.command.has_default_buffers().then(|| "H H".into()));
    if !run.command.is_ferrybench {
        table.facts.extend(run.command.facts.clone());
        table.topology.node_count = run.command.node_count;
    }
    mark_incomplete(&mut table, &problem);
    sink.notes.add(problem);
    Some(LoggedTable { start_line: run.line, table })
}

impl CrashMessage {
    fn citation(&self) -> String {
        format!("line {} says: {}", self.line, self.quote)
    }
}
