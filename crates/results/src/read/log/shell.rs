//! Follows the shell session or the script that a log shows: its prompts, variables, loops and commands.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::command::Command;
use super::launch::{self, LAUNCHERS};
use super::untitled::Named;
use crate::patterns::patterns;
use crate::run::Mpi;
use crate::text::clean_whole;
use crate::variables::recorded_value;

/// The most variables that are followed, and the longest value that is put in the place of a variable's name.
const MAX_VARIABLES: usize = 1024;
const LONGEST_EXPANSION: usize = 4096;
/// The most that the variables of one line may grow to, and the longest command with its continuation lines.
const LONGEST_COMMAND: usize = 64 << 10;
/// The most loops within each other, and the most variables of one.
const MAX_LOOPS: usize = 16;
/// The most benchmarks that one line runs.
const MAX_ON_A_LINE: usize = 64;
const SEPARATORS: [&str; 7] = [";", "&&", "||", "|", "|&", "&", "$"];

/// Any line that [`Shell::read`] has to see matches this.
pub(super) fn relevant() -> String {
    let words = format!(r"(?-u:\b)(?:{LAUNCHERS}|export|setenv|unset|ferry)(?-u:\b)|osu_|ferry_");
    let loops = r"for [A-Za-z_]+ in |for \(\(|while (?:read|\[|true|:)|(?:^|[;>:] *|  )(?:do|done)(?-u:\b)";
    let prompts = r"[$❯] |@[!-~]+[#%>] |\]# |(?:^| )\++ ";
    [&words, loops, prompts, r"[A-Z][A-Za-z0-9_]*=|#(?:!|SBATCH|PBS|BSUB)|\\$"].join("|")
}

patterns! {
    /// The first word of a command that matters.
    START = &format!(
        r#"(?x) (?:^|[\s$\#`"'(\]]) ( (?: [^\s`"'=]*/ )? (?: {LAUNCHERS} | osu_[a-z_.]+ | ferry(?:_[a-z_]+)? ) (?:\s|$)
            | (?: export | setenv | unset | declare\ -x | for | while | do ) \s | done \s* (?:$|[;|>]) | [A-Z][A-Za-z0-9_]*= )"#
    );
    /// What stands before a command that was typed or traced.
    PROMPT = r"(?:^|\s)(?:\++|[$%❯]|\S*[@:~\])]\S*[$#%>])\s*(?:(?:time|sudo|env|exec|nohup|timeout \S+)\s+)*$";
    /// The start of a line on which any other command was typed.
    TYPED = r"^(?:\(\S+\) )?(?:[$❯]|\[[^\]]*@[^\]]*\][$#]|\S+@\S+[$#%>]) +[A-Za-z./]";
    /// The start of a line that can only be the rest of a command.
    GOES_ON = r"^(?:--?[A-Za-z]|\S*osu_|[A-Z]\w*=\S* +(?:-|\S*osu_))";
    SCRIPT = r"^#(?:!\s*/|SBATCH |PBS |BSUB )";
    REFERENCE = r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))";
    /// The variables of MPIs, network libraries and GPU runtimes.
    TUNES = r"(?x)^(?: MV2 | MVP | UCX | UCC | OMPI_MCA | I_MPI | FI | MPIR_CVAR | MPICH | PSM[23]? | HCOLL | NCCL | MLX5
        | PAMI | HSA | CUDA | HIP | ROCR | ZE )_ | ^LD_PRELOAD$";
    /// Those that only say where software is, or start the job, and so differ between repeats.
    IRRELEVANT = r"(?x) ^PATH$ | ^(?:SLURM|PBS|OMPI_ALLOW)_ | (?:^|_)(?:HOME|ROOT|DIR|TMPDIR|VERSION|UUID|DIRECTORY)$
        | ^(?:CUDA|HIP|UCX|MV2|NCCL)_PATH$ | ^OMPI_MCA_(?:orte|ess|plm|oob|routed|pmix) | ^I_MPI_HYDRA_";
}

#[derive(Default)]
pub(super) struct Shell {
    /// All variables that were set, for the commands that refer to them.
    values: BTreeMap<String, String>,
    /// The exported variables that tune a run, with the values that may be stored.
    exported: BTreeMap<String, String>,
    exported_text: Option<Rc<str>>,
    /// The length of all such texts so far, each of which a table may hold on to.
    pub(super) exported_bytes: usize,
    /// `set -x` shows `A=1 mpirun` as an assignment on a line of its own, and then the command.
    traced: Vec<(String, String)>,
    /// The lines so far of a command that goes on.
    continued: String,
    /// The last line, if it has a launcher and no benchmark. A mail program may have wrapped the command there.
    unfinished: String,
    /// The variables of a loop that has not reached its `do`.
    loop_header: Option<Vec<String>>,
    /// The variables of each loop that has, from the outermost.
    loops: Vec<Vec<String>>,
    /// Whether a command or an export in those loops has referred to one of their variables.
    loop_varies: bool,
    /// Whether the lines are the text of a script, which may not have run.
    pub(super) in_script: bool,
}

/// A command that runs a benchmark, with the state of the shell at that point.
pub(super) struct Invocation {
    pub(super) command: Command,
    pub(super) variables: String,
    pub(super) repetition: Repetition,
    pub(super) in_script: bool,
}

/// How often a command that a log shows once may have run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repetition {
    Once,
    /// In a loop, in the same way each time.
    Repeated,
    /// In a loop whose variable changes the command.
    Varied,
}

impl Shell {
    /// Whether the command of the last line may go on.
    pub(super) fn is_continued(&self) -> bool {
        !self.continued.is_empty() || !self.unfinished.is_empty()
    }

    /// Reads a line, and returns the benchmarks that it runs.
    pub(super) fn read(&mut self, line: &str) -> Vec<Invocation> {
        self.in_script |= SCRIPT.is_match(line);
        let unfinished = std::mem::take(&mut self.unfinished);
        if !unfinished.is_empty() && GOES_ON.is_match(line) {
            self.continued = unfinished + " ";
        }
        if let Some(start) = line.strip_suffix('\\').filter(|_| self.continued.len() < LONGEST_COMMAND) {
            self.continued.extend([start, " "]);
            return Vec::new();
        }
        let line = std::mem::take(&mut self.continued) + line;
        let traced = std::mem::take(&mut self.traced);
        let Some(start) = START.captures(&line).and_then(|found| found.get(1)) else { return Vec::new() };
        let (before, text) = line.split_at(start.start());
        if self.in_script && before.starts_with('#') {
            return Vec::new();
        }
        let (is_prompted, is_traced) = (PROMPT.is_match(before), before.trim_end().ends_with('+'));
        self.in_script &= !is_prompted;
        // After prose or a logger's prefix, only a launcher or an export is taken for a command.
        let is_plain =
            is_prompted || ["", "#", "time", "env"].contains(&before.trim()) || before.trim_end().ends_with([';', '&']);
        let words = split(&self.expand(text));
        let mut invocations = Vec::new();
        for words in words.split(|word| SEPARATORS.contains(&word.as_str())) {
            let words = if is_plain && !is_traced { self.follow_loops(words) } else { words };
            match words {
                [first, rest @ ..] if ["export", "declare", "setenv", "unset"].contains(&first.as_str()) => {
                    self.note_loop_variables(rest);
                    self.export(first, rest);
                }
                _ if is_plain && words.iter().all(|word| launch::assignment(word).is_some()) => {
                    let assignments = words.iter().filter_map(|word| launch::assignment(word));
                    assignments.clone().for_each(|(name, value)| self.assign(name, value, before.is_empty()));
                    if is_traced {
                        self.traced = traced.iter().cloned().chain(assignments).take(MAX_VARIABLES).collect();
                    }
                }
                _ => {
                    let stands_alone = is_prompted || (is_plain && words.iter().any(|word| word.contains('/')));
                    let command = Command::of(words, stands_alone).filter(|_| invocations.len() < MAX_ON_A_LINE);
                    let Some(command) = command else { continue };
                    self.note_loop_variables(words);
                    invocations.push(self.invoke(command, &traced));
                }
            }
        }
        if invocations.is_empty()
            && line.len() < LONGEST_EXPANSION
            && words.iter().any(|word| launch::is_launcher(word))
        {
            self.unfinished.clone_from(&line);
        }
        invocations
    }

    /// The exported variables that tune a run, if there are any.
    pub(super) fn exported(&mut self) -> Option<Rc<str>> {
        if self.exported_text.is_none() && !self.exported.is_empty() {
            let text = text_of(self.exported.clone());
            self.exported_bytes += text.len();
            self.exported_text = Some(text.into());
        }
        self.exported_text.clone()
    }

    /// Notes the loop that a simple command starts or ends, and returns the rest of the command.
    fn follow_loops<'a>(&mut self, words: &'a [String]) -> &'a [String] {
        let Some((first, rest)) = words.split_first() else { return words };
        match first.as_str() {
            "for" | "while" => {
                let names = rest.iter().take_while(|word| *word != "in").take(MAX_LOOPS).cloned();
                self.loop_header = Some(names.inspect(|name| _ = self.values.remove(name)).collect());
            }
            "do" => {
                self.loops.extend(self.loop_header.take().filter(|_| self.loops.len() < MAX_LOOPS));
                return if rest.first().is_some_and(|word| word == "do") { rest } else { self.follow_loops(rest) };
            }
            "done" => {
                self.loops.pop();
                self.loop_varies &= !self.loops.is_empty();
            }
            _ => return words,
        }
        &[]
    }

    fn note_loop_variables(&mut self, words: &[String]) {
        let mut names = words.iter().flat_map(|word| REFERENCE.captures_iter(word)).map(|found| name_in(&found));
        let is_of_loop = |name| self.loops.iter().flatten().any(|own| own == name);
        self.loop_varies |= !self.loops.is_empty() && names.any(is_of_loop);
    }

    fn export(&mut self, builtin: &str, words: &[String]) {
        match (builtin, words) {
            ("setenv", [name, value, ..]) => self.set(name, Some(value)),
            ("unset", names) => names.iter().for_each(|name| self.set(name, None)),
            _ => {
                for word in words {
                    match word.split_once('=') {
                        Some((name, value)) => self.set(name, Some(value)),
                        None => {
                            self.values.get(word).cloned().into_iter().for_each(|value| self.set(word, Some(&value)))
                        }
                    }
                }
            }
        }
    }

    /// An assignment with no prompt may be the output of `env`. The ranks print their visible devices in no order.
    fn assign(&mut self, name: String, value: String, may_be_listing: bool) {
        let is_listed = may_be_listing && !self.in_script && !name.ends_with("_VISIBLE_DEVICES");
        if is_listed {
            self.set(&name, Some(&value));
        } else if self.values.len() < MAX_VARIABLES && value.len() <= LONGEST_EXPANSION {
            self.values.insert(name, value);
        }
    }

    /// Exports a variable, or unsets it.
    fn set(&mut self, name: &str, value: Option<&str>) {
        self.values.remove(name);
        if self.exported.remove(name).is_some() || TUNES.is_match(name) {
            self.exported_text = None;
        }
        let Some(value) = value else { return };
        self.assign(name.into(), value.into(), false);
        if TUNES.is_match(name) && !IRRELEVANT.is_match(name) && self.exported.len() < MAX_VARIABLES {
            self.exported.insert(name.into(), recorded_value(name, value));
        }
    }

    fn invoke(&self, mut command: Command, traced: &[(String, String)]) -> Invocation {
        let forwarded = command.launch.forwarded.iter().filter(|name| TUNES.is_match(name));
        let forwarded: Vec<_> =
            forwarded.filter_map(|name| Some((name.clone(), self.values.get(name)?.clone()))).collect();
        // A traced assignment may also be one of the script's own, such as a counter.
        let traced = traced.iter().filter(|(name, _)| TUNES.is_match(name)).cloned();
        let own = forwarded.into_iter().chain(traced).chain(std::mem::take(&mut command.launch.variables));
        let is_read = command.program != Named::AnotherTest;
        let mut variables = if is_read { self.exported.clone() } else { BTreeMap::new() };
        for (name, value) in own.filter(|(name, _)| !IRRELEVANT.is_match(name)) {
            let value = recorded_value(&name, &value);
            variables.insert(name, value);
        }
        let repetition = match (self.loops.is_empty(), self.loop_varies) {
            (true, _) => Repetition::Once,
            (false, false) => Repetition::Repeated,
            (false, true) => Repetition::Varied,
        };
        Invocation { command, variables: text_of(variables), repetition, in_script: self.in_script }
    }

    /// The text with the value of each known variable in the place of its name.
    fn expand(&self, text: &str) -> String {
        let mut room = LONGEST_COMMAND;
        let value = |found: &regex::Captures| {
            let value = self.values.get(name_in(found)).filter(|value| value.len() <= room);
            room -= value.map_or(0, String::len);
            value.map_or(&found[0], String::as_str).to_owned()
        };
        REFERENCE.replace_all(text, value).into()
    }
}

/// Whether a command was typed on this line, after which the output is no longer that of the run before.
pub(super) fn is_typed(line: &str) -> bool {
    TYPED.is_match(line)
}

fn name_in<'a>(reference: &regex::Captures<'a>) -> &'a str {
    reference.get(1).or(reference.get(2)).map_or("", |name| name.as_str())
}

/// As a record states them.
fn text_of(variables: BTreeMap<String, String>) -> String {
    clean_whole(&Mpi { version: String::new(), library: String::new(), variables }.variables_text())
}

/// The words of a line, without its redirections, and with those of a command that it quotes, as after `bash -c`.
fn split(line: &str) -> Vec<String> {
    let words = |text: &str| {
        let text = text.replace(';', " ; ").replace('`', " ");
        let loosely = || text.split_whitespace().map(|word| word.trim_matches(['"', '\'']).into()).collect();
        shlex::split(&text).unwrap_or_else(loosely)
    };
    let mut is_script = false;
    let all = words(line).into_iter().flat_map(|word: String| {
        let holds_command =
            word.contains(' ') && word.contains("osu_") && (is_script || launch::assignment(&word).is_none());
        is_script = word.starts_with('-') && word.ends_with('c');
        if holds_command { words(&word) } else { vec![word] }
    });
    // What follows a redirection is no argument, and is passed over as a command of its own.
    all.map(|word| if word.trim_start_matches(['1', '2', '&']).starts_with('>') { ";".into() } else { word }).collect()
}
