//! Tracks what the text around the tables of a log says about them: the commands that ran, the exported variables,
//! crash messages and network warnings.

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
    /// Matches every line that can matter here, so that any other line costs only one search.
    RELEVANT = &[&shell::relevant(), trouble::DEATH, trouble::NO_FAST_NETWORK, "```"].join("|");
    /// Matches the name of a benchmark program, except in a stack trace or as a directory in a path.
    PROGRAM = r"(?-u:\b)((?:osu|ferry)_[a-z_]+)(?:$|[^(\[/a-z_])";
    /// Matches text that mentions where buffers are, such as `D D`, `host` or `GPU`.
    BUFFERS = r"(?-u)\b(?:[DH][ 2-]?[DH]|(?i:gpus?|device|host|cuda|rocm|managed))\b";
}

/// A line of the log that reports that a process crashed or was killed.
#[derive(Clone)]
pub(super) struct Death {
    pub(super) line: usize,
    pub(super) quote: String,
}

/// A command in the log that runs a supported benchmark.
pub(super) struct Run {
    pub(super) line: usize,
    /// The host name in the prefix of the command's line.
    pub(super) label: Option<String>,
    pub(super) kind: Benchmark,
    pub(super) is_ours: bool,
    pub(super) is_query: bool,
    pub(super) buffers: Option<String>,
    /// Whether the command certainly has no buffer arguments, which means host buffers.
    pub(super) names_no_buffers: bool,
    pub(super) accelerator: Option<Accelerator>,
    /// The largest message size that the command asks for, in bytes, if it is known.
    pub(super) largest: Option<usize>,
    pub(super) facts: Facts,
    pub(super) repetition: Repetition,
    /// Whether the command is in the listing of a script, and so may never have run.
    pub(super) in_script: bool,
    /// The first crash message that followed the command before any table did.
    pub(super) death: Option<Death>,
}

/// What the log said before one table started, and any crash message or warning that followed it.
#[derive(Clone, Default)]
pub(super) struct Surroundings {
    /// The table's position in the log, counted from 1. It orders tables that start on the same line.
    pub(super) number: usize,
    /// The host name in the prefix of the table's lines.
    pub(super) label: Option<String>,
    pub(super) caption: Caption,
    /// The tuning variables that were exported when the table started, as a formatted list.
    pub(super) exported: Option<Rc<str>>,
    pub(super) network_warning: Option<String>,
    pub(super) death: Option<Death>,
}

/// The command or table that the current lines of output are attributed to.
#[derive(Default, PartialEq)]
pub(super) enum Subject {
    /// No command and no table has been seen yet.
    #[default]
    Start,
    /// The latest benchmark command, which has not printed a table yet.
    Run,
    /// The open table of this stream.
    Table(Writer),
    /// Anything else, such as an unrelated command.
    Other,
}

/// Something in a line of text that affects the open tables.
pub(super) enum Event {
    /// A benchmark command starts, which ends the open table.
    Command,
    Death(Death),
    /// The MPI warns that it cannot use the fast network. Holds the quoted line.
    NetworkWarning(String),
}

/// The state that is collected from all text of a log other than its tables.
#[derive(Default)]
pub(super) struct Context {
    shell: Shell,
    pub(super) runs: Vec<Run>,
    pub(super) subject: Subject,
    /// A crash message that came before any command or table. Some launchers print standard error first.
    pub(super) early_death: Option<Death>,
    /// A network warning that has not been attached to a table yet.
    pub(super) network_warning: Option<String>,
    caption: Caption,
    tables: usize,
    /// The latest line of text. It is cleared when a table or a benchmark command starts.
    last_text: String,
}

impl Context {
    /// Parses a line that holds text other than table parts. `text` is `line` without its prefixes.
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
        // In a Markdown document, the text after a block of commands is not their output.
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

    /// Returns how many bytes of exported variables have been formatted since the last call.
    pub(super) fn take_exported_bytes(&mut self) -> usize {
        std::mem::take(&mut self.shell.exported_bytes)
    }

    /// Numbers a table that starts at the current line, and returns what is known about it.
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

    /// Records that a stream has definitely started a table. The table takes any pending network warning, and later
    /// output is attributed to it.
    pub(super) fn enter(&mut self, writer: &Writer, surroundings: &mut Surroundings) {
        surroundings.network_warning = surroundings.network_warning.take().or(self.network_warning.take());
        (self.subject, self.caption.program, self.shell.in_script) = (Subject::Table(writer.clone()), None, false);
        self.last_text.clear();
    }
}
