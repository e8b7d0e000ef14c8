//! What the lines around the tables say of them: the commands that ran, and the trouble that they had.

use std::rc::Rc;

use super::command;
use super::marks::Writer;
use super::shell::{self, Invocation, Repetition, Shell};
use super::trouble;
use super::untitled::{Caption, Named};
use crate::benchmark::Benchmark;
use crate::patterns::patterns;
use crate::table::{Accelerator, Facts};

patterns! {
    /// Any line that can matter here, so that all others take one search.
    RELEVANT = &[&shell::relevant(), trouble::DEATH, trouble::NO_FAST_NETWORK, "```"].join("|");
    /// Not within a stack trace or a path.
    PROGRAM = r"(?-u:\b)((?:osu|ferry)_[a-z_]+)(?:$|[^(\[/a-z_])";
    BUFFERS = r"(?-u)\b(?:[DH][ 2-]?[DH]|(?i:gpus?|device|host|cuda|rocm|managed))\b";
}

/// A line that says that a process died.
#[derive(Clone)]
pub(super) struct Death {
    pub(super) line: usize,
    pub(super) quote: String,
}

/// A command that runs one of the benchmarks that we read.
pub(super) struct Run {
    pub(super) line: usize,
    /// The host in the label of its line.
    pub(super) label: Option<String>,
    pub(super) kind: Benchmark,
    pub(super) is_ours: bool,
    pub(super) is_query: bool,
    pub(super) buffers: Option<String>,
    /// Whether it surely names no buffers, which then are on the host.
    pub(super) names_no_buffers: bool,
    pub(super) accelerator: Option<Accelerator>,
    pub(super) largest: Option<usize>,
    pub(super) facts: Facts,
    pub(super) repetition: Repetition,
    pub(super) in_script: bool,
    /// What followed it before any table did.
    pub(super) death: Option<Death>,
}

/// What was known of a table when it started, and what came after its rows.
#[derive(Clone, Default)]
pub(super) struct Surroundings {
    /// Its place among the tables, which tells apart those that start on one line.
    pub(super) number: usize,
    /// The host in the label of its lines.
    pub(super) label: Option<String>,
    pub(super) caption: Caption,
    pub(super) exported: Option<Rc<str>>,
    pub(super) network_warning: Option<String>,
    pub(super) death: Option<Death>,
}

/// Whose output the lines are now.
#[derive(Default, PartialEq)]
pub(super) enum Subject {
    /// No command and no table has been seen.
    #[default]
    Start,
    /// The last of the runs, which has printed no table yet.
    Run,
    Table(Writer),
    Other,
}

/// What a line means for the table that is open.
pub(super) enum Event {
    /// A benchmark is started, so the table has ended.
    Command,
    Death(Death),
    NetworkWarning(String),
}

#[derive(Default)]
pub(super) struct Context {
    shell: Shell,
    pub(super) runs: Vec<Run>,
    pub(super) subject: Subject,
    /// A death before any command or table. Some launchers print standard error first.
    pub(super) early_death: Option<Death>,
    /// One that no table has followed yet.
    pub(super) network_warning: Option<String>,
    caption: Caption,
    tables: usize,
    /// The last line of text, unless a table has started since.
    last_text: String,
}

impl Context {
    /// Reads a line that is more than parts of tables. `text` is the `line` without its prefixes.
    pub(super) fn read(&mut self, line: &str, text: &str, writer: &Writer, number: usize) -> Option<Event> {
        if !text.is_empty() && !text.starts_with("```") {
            text.clone_into(&mut self.last_text);
        }
        if !self.shell.is_continued() && !RELEVANT.is_match(line.trim_end()) {
            return None;
        }
        if !shell::is_typed(text)
            && let Some(quote) = trouble::death(line.trim())
        {
            return self.take_death(Death { line: number, quote });
        }
        if let Some(quote) = trouble::network_warning(line) {
            return Some(Event::NetworkWarning(quote));
        }
        // In a manual, what follows a block of commands is not their output.
        if shell::is_typed(text) || (text.starts_with("```") && self.subject == Subject::Run) {
            self.subject = Subject::Other;
        }
        let mut named = PROGRAM.captures_iter(text).filter_map(|found| Some(command::program(&found[1])?.0));
        if let Some(first) = named.next() {
            (self.caption.program, self.caption.line) =
                (named.all(|other| other == first).then_some(first), Some(number));
        }
        let invocations = self.shell.read(text);
        let event = (!invocations.is_empty()).then_some(Event::Command);
        invocations.into_iter().for_each(|invocation| self.take_command(invocation, writer, number));
        event
    }

    fn take_death(&mut self, death: Death) -> Option<Event> {
        match (&self.subject, self.runs.last_mut()) {
            _ if self.shell.in_script => {}
            (Subject::Start, _) => _ = self.early_death.get_or_insert(death),
            (Subject::Run, Some(run)) => _ = run.death.get_or_insert(death),
            (Subject::Table(_), _) => return Some(Event::Death(death)),
            _ => {}
        }
        None
    }

    fn take_command(&mut self, invocation: Invocation, writer: &Writer, line: usize) {
        let Invocation { mut command, variables, repetition, in_script } = invocation;
        (self.subject, self.early_death) = (Subject::Other, None);
        (self.caption.program, self.caption.line) = (Some(command.program), None);
        self.last_text.clear();
        let Named::Benchmark(kind) = command.program else { return };
        self.subject = Subject::Run;
        self.runs.push(Run {
            line,
            label: writer.host.clone(),
            kind,
            facts: command.facts(variables),
            is_ours: command.is_ours,
            is_query: command.is_query,
            names_no_buffers: command.buffers.is_none() && command.is_understood,
            buffers: command.buffers,
            accelerator: command.accelerator,
            largest: command.largest,
            repetition,
            in_script,
            death: None,
        });
    }

    /// The bytes that exported variables have taken since the last call.
    pub(super) fn take_exported_bytes(&mut self) -> usize {
        std::mem::take(&mut self.shell.exported_bytes)
    }

    /// What is known of a table that starts now.
    pub(super) fn surroundings(&mut self, writer: &Writer) -> Surroundings {
        self.tables += 1;
        Surroundings {
            number: self.tables,
            label: writer.host.clone(),
            caption: Caption { mentions_buffers: BUFFERS.is_match(&self.last_text), ..self.caption },
            exported: self.shell.exported(),
            ..Surroundings::default()
        }
    }

    /// Notes that a writer has surely started a table, to which the lines above it belong.
    pub(super) fn enter(&mut self, writer: &Writer, surroundings: &mut Surroundings) {
        surroundings.network_warning = surroundings.network_warning.take().or(self.network_warning.take());
        (self.subject, self.caption.program, self.shell.in_script) = (Subject::Table(writer.clone()), None, false);
        self.last_text.clear();
    }
}
