//! Finalizes the tables after a whole log has been read: matches each table with the command that printed it, copies
//! the command's settings into it, and marks runs that aborted or printed nothing.

use itertools::Itertools;

use super::command::USUAL_LARGEST;
use super::context::{Context, Death, Run, Surroundings};
use super::shell::Repetition;
use crate::read::draft::Draft;
use crate::read::syntax::Title;
use crate::read::{Cause, Reading};
use crate::table::{Fact, Status, Table};
use crate::text::{clean, clean_whole};

/// The maximum total size, in bytes, of the facts of all commands and tables in one log.
const MAX_FACT_BYTES: usize = 256 << 20;

/// Where a table was in its log, and what the surrounding lines said about it.
pub(super) struct Origin {
    /// The number of the table's first line.
    pub(super) start: usize,
    pub(super) surroundings: Surroundings,
    pub(super) is_ours: bool,
    /// Whether the table names no buffers, and its title shows that OSU did not use a GPU.
    pub(super) host_only: bool,
    /// For an untitled table, the buffers of the earlier table of the same benchmark.
    pub(super) inherited_buffers: Option<String>,
}

/// Counts bytes of facts against [`MAX_FACT_BYTES`]. A few lines of a log can be copied into many tables, so the file
/// size alone does not bound memory use.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    pub(super) fn spend<'a>(&mut self, texts: impl IntoIterator<Item = &'a String>) -> Result<(), Cause> {
        self.spend_bytes(texts.into_iter().map(String::len).sum())
    }

    pub(super) fn spend_bytes(&mut self, bytes: usize) -> Result<(), Cause> {
        self.0 += bytes;
        if self.0 <= MAX_FACT_BYTES {
            return Ok(());
        }
        Err(Cause::Bad(format!("the settings of its runs exceed the limit of {} MiB", MAX_FACT_BYTES >> 20)))
    }
}

/// Completes the tables of a log from its commands and crash messages, and sorts them by line. `origins` has one entry
/// for each table in `sink`. A command that crashed without printing a table gets an empty, incomplete one.
pub(super) fn settle(
    reading: &mut Reading,
    origins: Vec<Origin>,
    context: Context,
    budget: &mut Budget,
) -> Result<(), Cause> {
    let tables = origins.into_iter().zip(std::mem::take(&mut reading.results.tables));
    let mut tables = tables.sorted_by_key(|(origin, _)| (origin.start, origin.surroundings.number)).collect_vec();
    let (runs, mut early_death) = (context.runs, context.early_death);
    let printers = find_commands(&tables, &runs, reading);
    let mut has_table = vec![false; runs.len()];
    let mut kept = Vec::with_capacity(tables.len());
    while let Some((origin, mut table)) = tables.pop() {
        let printer = printers[tables.len()].filter(|&(run, _)| agree(&runs[run], &origin, &table));
        let run = printer.map(|(run, _)| &runs[run]);
        printer.into_iter().for_each(|(run, _)| has_table[run] = true);
        if run.is_some_and(|run| run.is_query) && table.points.is_empty() {
            continue;
        }
        // A crash message at the top of the log can only have ended the last table, which this loop visits first.
        let death_before = run.map_or(early_death.take(), |run| run.death.clone());
        early_death = None;
        judge_end(&mut table, &origin, run, death_before, reading);
        describe(&mut table, &origin, run.zip(printer.map(|(_, pass)| pass)), reading);
        budget.spend(table.facts.values())?;
        kept.push((origin.start, table));
    }
    kept.reverse();
    for (run, _) in runs.iter().zip(has_table).filter(|(run, has_table)| !has_table && !run.in_script && !run.is_query)
    {
        let Some(table) = table_of_failure(run, reading) else { continue };
        reading.keep(table)?;
        kept.extend(reading.results.tables.pop().map(|table| (run.line, table)));
    }
    reading.results.tables = kept.into_iter().sorted_by_key(|(start, _)| *start).map(|(_, table)| table).collect();
    Ok(())
}

/// Returns, for each table, the index of the command that printed it and the loop iteration, counted from 1.
///
/// A log is a sequence of batches, each of some commands followed by some tables. Matches stay within a batch.
fn find_commands(tables: &[(Origin, Table)], runs: &[Run], reading: &mut Reading) -> Vec<Option<(usize, usize)>> {
    let mut printers = vec![None; tables.len()];
    let runs_before = |table: &usize| runs.partition_point(|run| run.line <= tables[*table].0.start);
    let mut first_run = 0;
    for (end, batch) in &(0..tables.len()).chunk_by(runs_before) {
        let batch = batch.collect_vec();
        let labels = batch.iter().map(|&table| &tables[table].0.surroundings.label).counts();
        // A label before a command, such as `Running:`, is a host name only if a table has the same label.
        let label_of = |run: &Run| run.label.clone().filter(|_| labels.contains_key(&run.label));
        let commands = (first_run..end).into_group_map_by(|&run| (runs[run].kind, label_of(&runs[run])));
        let peers = batch.iter().copied().into_group_map_by(|&index| {
            let (origin, table) = &tables[index];
            (table.kind, origin.surroundings.label.clone(), table.fact(Fact::Datatype), table.fact(Fact::Label))
        });
        for ((kind, label, ..), peers) in peers.into_iter().sorted_by_key(|(_, peers)| peers[0]) {
            let Some(candidates) = commands.get(&(kind, label)).or_else(|| commands.get(&(kind, None))) else {
                continue;
            };
            let Some(chosen) = choose(candidates, peers.len(), runs) else {
                let line = tables[peers[0]].0.start;
                reading
                    .notes
                    .add(format!("cannot tell which command printed the table at line {line}, so none is used"));
                continue;
            };
            let count = if chosen.iter().all(|&run| runs[run].repetition != Repetition::Once) {
                peers.len()
            } else {
                chosen.len()
            };
            for (place, (table, run)) in peers.into_iter().zip(chosen.iter().cycle()).take(count).enumerate() {
                printers[table] = Some((*run, place / chosen.len() + 1));
            }
        }
        first_run = end;
    }
    printers
}

/// Chooses which of the `candidates`, all commands of one benchmark, printed `tables` consecutive tables. Returns
/// `None` if that is ambiguous.
fn choose(candidates: &[usize], tables: usize, runs: &[Run]) -> Option<Vec<usize>> {
    const MOST: usize = 1024;
    let candidates = &candidates[candidates.len().saturating_sub(MOST.max(tables))..];
    let survivors = candidates.iter().copied().filter(|&run| runs[run].death.is_none()).collect_vec();
    let (&last, in_loop) = (candidates.last()?, candidates.iter().all(|&run| runs[run].repetition != Repetition::Once));
    let is_like_last =
        |&run: &usize| (&runs[run].facts, &runs[run].buffers) == (&runs[last].facts, &runs[last].buffers);
    if candidates.len() == tables || (in_loop && tables.is_multiple_of(candidates.len())) {
        Some(candidates.into())
    } else if tables == 1 && !runs[last].in_script {
        Some(vec![last])
    } else if survivors.len() == tables {
        Some(survivors)
    } else {
        candidates.iter().all(is_like_last).then(|| candidates[candidates.len().saturating_sub(tables)..].into())
    }
}

/// Returns false if the table's buffers or program show that this command cannot have printed it.
fn agree(run: &Run, origin: &Origin, table: &Table) -> bool {
    let buffers_differ =
        !origin.host_only && table.buffers.is_some() && run.buffers.is_some() && table.buffers != run.buffers;
    !buffers_differ && (origin.is_ours || !run.is_ours)
}

/// Marks a table as incomplete if it has no rows, or if its run crashed before the largest size. A crash after the
/// largest size only adds a note.
fn judge_end(
    table: &mut Table,
    origin: &Origin,
    run: Option<&Run>,
    death_before: Option<Death>,
    reading: &mut Reading,
) {
    let last = table.points.last();
    let is_short = match (table.status, last, run.and_then(|run| run.largest)) {
        (_, None, _) | (Some(Status::Incomplete), ..) => true,
        (Some(_), ..) => false,
        (None, Some(last), Some(largest)) => last.size <= largest / 2,
        (None, Some(last), None) => last.size != USUAL_LARGEST,
    };
    // OSU exits at a row that fails validation, and the launcher reports the exit code. That is not a crash.
    let has_failed = last.is_some_and(|last| last.failed());
    let death = origin.surroundings.death.clone().or(death_before.filter(|_| is_short)).filter(|_| !has_failed);
    let problem = match (death, last) {
        (Some(Death { line, quote }), Some(_)) if !is_short => {
            let start = origin.start;
            return reading.notes.add(format!("the table at line {start} is complete, but line {line} says: {quote}"));
        }
        (Some(death), Some(last)) => format!("after the row of {} B, {}", last.size, death.text()),
        (Some(death), None) => format!("before the first row, {}", death.text()),
        (None, None) => format!("the table at line {} has no rows", origin.start),
        (None, Some(_)) => return,
    };
    if last.is_none() {
        reading.notes.add(format!("the table at line {} has no rows", origin.start));
    }
    table.status = table.status.filter(|&status| status == Status::NotAResult).or(Some(Status::Incomplete));
    table.problems.push(clean(&format!("INCOMPLETE: {problem}")));
}

/// Adds the facts that only the table's command, line prefixes and exported variables state.
fn describe(table: &mut Table, origin: &Origin, run: Option<(&Run, usize)>, reading: &mut Reading) {
    let Surroundings { label, exported, network_warning, .. } = &origin.surroundings;
    table.network_warning.clone_from(network_warning);
    if let Some((run, pass)) = run.filter(|_| !origin.is_ours) {
        if let Some(asked) =
            run.buffers.as_ref().filter(|&asked| origin.host_only && table.buffers.as_ref() != Some(asked))
        {
            reading.notes.add(format!(
                "line {} asks for {asked}, but the title at line {} names no accelerator, so OSU used host buffers",
                run.line, origin.start
            ));
        }
        // If the title has a suffix such as `-CUDA`, a command with neither buffers nor `-d` must be abbreviated.
        let is_on_host = run.names_no_buffers && (table.accelerator.is_none() || run.accelerator.is_some());
        table.buffers = table.buffers.take().or(run.buffers.clone()).or(is_on_host.then(|| "H H".into()));
        table.accelerator = table.accelerator.or(run.accelerator);
        for (&fact, text) in &run.facts {
            if (fact == Fact::Checked && table.points.is_empty())
                || (fact != Fact::Checked && !table.facts.contains_key(&fact))
            {
                table.facts.insert(fact, text.clone());
            }
        }
        if run.repetition == Repetition::Varied {
            table.facts.entry(Fact::Label).or_insert(format!("pass {pass} of a loop"));
        }
    }
    table.buffers = table.buffers.take().or(origin.inherited_buffers.clone());
    let exported = exported.as_deref().filter(|_| !origin.is_ours).map(|text| (Fact::MpiVariables, text));
    for (fact, text) in label.as_deref().map(|host| (Fact::Host, host)).into_iter().chain(exported) {
        table.facts.entry(fact).or_insert_with(|| clean_whole(text));
    }
}

/// Returns an empty, incomplete table for a command that crashed before it printed a title, or `None` if it did not
/// crash.
fn table_of_failure(run: &Run, reading: &mut Reading) -> Option<Table> {
    let problem = format!("the command at line {} printed no table; {}", run.line, run.death.as_ref()?.text());
    let title = (!run.is_ours).then(|| Title::of_osu(run.kind));
    let mut table = Draft::new(title, run.line).finish(&reading.source, run.kind);
    table.buffers = run.buffers.clone().or(run.names_no_buffers.then(|| "H H".into()));
    table.facts.extend(run.facts.clone().into_iter().filter(|_| !run.is_ours));
    (table.status, table.problems) = (Some(Status::Incomplete), vec![clean(&format!("INCOMPLETE: {problem}"))]);
    reading.notes.add(problem);
    Some(table)
}

impl Death {
    fn text(&self) -> String {
        format!("line {} says: {}", self.line, self.quote)
    }
}
