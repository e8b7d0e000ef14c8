//! Parses a command line in a log that runs an OSU or ferrybench benchmark, to find its buffers and settings.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::launch::Launch;
use super::untitled::Named;
use crate::benchmark::Benchmark;
use crate::buffers;
use crate::patterns::patterns;
use crate::table::{Accelerator, Fact, Facts};
use crate::text::clean_whole;

/// The largest message size, in bytes, that OSU measures without `-m`.
pub(super) const USUAL_LARGEST: usize = 4 << 20;
const USUAL_WINDOW: &str = "64";
/// The short and long names of the OSU options that take a value.
const WITH_VALUE: [(char, &str); 15] = [
    ('m', "message-size"),
    ('i', "iterations"),
    ('x', "warmup"),
    ('W', "window-size"),
    ('b', "buffer-num"),
    ('u', "validation-warmup"),
    ('d', "accelerator"),
    ('T', "type"),
    ('D', "ddt"),
    ('G', "graph"),
    ('P', "papi"),
    ('t', "num-test-calls"),
    ('p', "num-pairs"),
    ('R', "print-rate"),
    ('M', "mem-limit"),
];

patterns! {
    PROGRAM = r"^(?:.*/)?(osu|ferry)_([a-z_]+?)(?:\.(?:py|x|exe|cuda|rocm|openmpi|mpich))?$";
}

/// A parsed benchmark command line, including its launcher.
pub(super) struct Command {
    pub(super) program: Named,
    /// Whether the program is ferrybench, whose printed header already states all that the command line could.
    pub(super) is_ours: bool,
    /// Whether the command only asks for help or the version.
    pub(super) is_query: bool,
    pub(super) buffers: Option<String>,
    /// Whether every positional argument was understood, so that none of them can be an unrecognized buffer argument.
    pub(super) is_understood: bool,
    pub(super) accelerator: Option<Accelerator>,
    /// The largest message size in bytes, or `None` if the value of `-m` could not be parsed.
    pub(super) largest: Option<usize>,
    pub(super) launch: Launch,
    facts: Facts,
}

/// Parses a name or path such as `./osu_bw`. Returns the program, and whether it is one of ferrybench's.
pub(super) fn program(word: &str) -> Option<(Named, bool)> {
    let found = word.contains('_').then(|| PROGRAM.captures(word))??;
    Some((found[2].parse().map_or(Named::AnotherTest, Named::Benchmark), &found[1] == "ferry"))
}

/// Finds the benchmark in a command line. Returns the index of its first argument, the number of arguments that name
/// it, the program, and whether it is ferrybench. The last match wins, because a launcher option may have a value such
/// as `osu_hosts`.
fn find_program(words: &[String]) -> Option<(usize, usize, Named, bool)> {
    words.iter().enumerate().rev().find_map(|(at, word)| {
        if word.starts_with('-') || word.contains('=') {
            return None;
        }
        let next = |skipped: usize| words.get(at + skipped).map(String::as_str);
        let benchmark = |name: Option<&str>| name?.parse::<Benchmark>().ok().map(Named::Benchmark);
        match word.rsplit('/').next()? {
            "ferry" => Some((at, 2, benchmark(next(1))?, true)),
            "run.py" if next(1) == Some("--benchmark") => {
                Some((at, 3, next(2)?.parse().map_or(Named::AnotherTest, Named::Benchmark), false))
            }
            _ => program(word).map(|(named, is_ours)| (at, 1, named, is_ours)),
        }
    })
}

impl Command {
    /// Parses the arguments of one simple command, or returns `None` if it runs no benchmark. A command without a
    /// launcher is accepted only if the caller allows it and nothing but variable assignments precedes the program.
    pub(super) fn of(words: &[String], may_stand_alone: bool) -> Option<Self> {
        let mut segments = words.split(|word| word == ":");
        let first = segments.next()?;
        let (at, length, program, is_ours) = find_program(first)?;
        let mut command = Self {
            program,
            is_ours,
            is_query: false,
            buffers: None,
            is_understood: true,
            accelerator: None,
            largest: Some(USUAL_LARGEST),
            launch: Launch::default(),
            facts: Facts::new(),
        };
        command.launch.read(&first[..at]);
        let stands_alone = may_stand_alone && first[..at].iter().all(|word| word.contains('='));
        if !command.launch.has_launcher && !stands_alone {
            return None;
        }
        command.read_arguments(&first[at + length..]);
        for segment in segments {
            command.launch.read(&segment[..find_program(segment).map_or(0, |(at, ..)| at)]);
        }
        Some(command)
    }

    /// Parses the arguments that follow the program: its options, and the send and receive buffers.
    fn read_arguments(&mut self, words: &[String]) {
        let (mut words, mut places) = (words.iter().map(String::as_str), Vec::new());
        while let Some(word) = words.next() {
            let Some(option) = word.strip_prefix('-') else {
                // The command may be quoted inside a sentence, so ignore trailing punctuation.
                let word = word.trim_end_matches([',', '.', ':', ')']);
                match buffers::is_place(word) && word == word.to_uppercase() {
                    true => places.push(word),
                    false => self.is_understood = false,
                }
                continue;
            };
            let (letter, attached) =
                match option.strip_prefix('-').map(|long| long.split_once('=').unwrap_or((long, ""))) {
                    // OMB-Py selects host or device memory by the array type in `--buffer`.
                    Some(("buffer", attached)) => {
                        let array = Some(attached).filter(|array| !array.is_empty()).or_else(|| words.next());
                        places = vec![
                            if array.is_some_and(|array| ["cupy", "pycuda", "numba"].contains(&array)) {
                                "D"
                            } else {
                                "H"
                            };
                            2
                        ];
                        continue;
                    }
                    Some(("help" | "version", _)) => ('h', ""),
                    Some(("validation", _)) => ('c', ""),
                    Some((name, attached)) => {
                        let known = WITH_VALUE.iter().find(|(_, long)| long.starts_with(name));
                        (known.map_or('?', |&(letter, _)| letter), attached)
                    }
                    None => option.chars().next().map_or(('?', ""), |letter| (letter, &option[letter.len_utf8()..])),
                };
            let takes_next = attached.is_empty() && WITH_VALUE.iter().any(|&(short, _)| short == letter);
            self.take_option(letter, if takes_next { words.next().unwrap_or_default() } else { attached });
        }
        match places[..] {
            [send, receive] => self.buffers = Some(format!("{send} {receive}")),
            [] => {}
            _ => self.is_understood = false,
        }
    }

    fn take_option(&mut self, letter: char, value: &str) {
        let is_number = value.parse::<u64>().is_ok() || value.starts_with('$');
        let (fact, value) = match letter {
            'h' | 'v' => return self.is_query = true,
            'd' => return self.accelerator = Some(Accelerator::named(value)),
            'm' => {
                let largest = value.rsplit(':').next().filter(|largest| !largest.is_empty());
                return self.largest = largest.map_or(Some(USUAL_LARGEST), |largest| largest.parse().ok());
            }
            'D' => return drop(self.launch.options.insert("ddt", value.into())),
            'c' => (Fact::Checked, "validation"),
            'W' if is_number && value != USUAL_WINDOW => (Fact::Window, value),
            'b' if value.eq_ignore_ascii_case("multiple") => (Fact::BufferNum, "multiple"),
            'i' if is_number => (Fact::Iterations, value),
            'x' if is_number => (Fact::Warmup, value),
            _ => return,
        };
        self.facts.insert(fact, clean_whole(value));
    }

    /// Takes the facts out of the command. `variables` is the formatted list of its environment variables.
    pub(super) fn facts(&mut self, variables: String) -> Facts {
        let launch = std::mem::take(&mut self.launch);
        let hosts = launch.hosts().into_iter().filter(|host| !["localhost", "127.0.0.1"].contains(host)).join(" and ");
        // The header of mbw_mr states the number of pairs, but that of multi_lat may not.
        let pairs = launch.unusual_ranks().filter(|_| self.program == Named::Benchmark(Benchmark::MultiLat));
        let stated = [
            (Fact::Host, hosts),
            (Fact::MpiVariables, variables),
            (Fact::Options, text_of(&launch.options)),
            (Fact::Nodes, launch.nodes().map(|nodes| nodes.to_string()).unwrap_or_default()),
            (Fact::Pairs, pairs.map(|ranks| (ranks / 2).to_string()).unwrap_or_default()),
        ];
        let stated = stated.into_iter().map(|(fact, text)| (fact, clean_whole(&text)));
        stated.filter(|(_, text)| !text.is_empty()).chain(std::mem::take(&mut self.facts)).collect()
    }
}

fn text_of(options: &BTreeMap<&str, String>) -> String {
    options.iter().map(|(name, value)| format!("{name}={value}")).join(" ")
}
