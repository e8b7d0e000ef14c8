//! A command line that runs a benchmark, and the facts that it states.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::launch::Launch;
use super::untitled::Named;
use crate::benchmark::Benchmark;
use crate::buffers;
use crate::patterns::patterns;
use crate::table::{Accelerator, Fact, Facts};
use crate::text::clean_whole;

/// The largest size that OSU measures unless it is told otherwise.
pub(super) const USUAL_LARGEST: usize = 4 << 20;
const USUAL_WINDOW: &str = "64";
/// OSU's options that take a value, by their short and their long names.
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

pub(super) struct Command {
    pub(super) program: Named,
    /// Whether it runs one of our programs, whose header says all that the command line could.
    pub(super) is_ours: bool,
    /// Whether it only asks for help or the version.
    pub(super) is_query: bool,
    pub(super) buffers: Option<String>,
    /// Whether all its arguments were understood, so that none of them can be the buffers.
    pub(super) is_understood: bool,
    pub(super) accelerator: Option<Accelerator>,
    /// The largest size that it asks for, if that can be told.
    pub(super) largest: Option<usize>,
    pub(super) launch: Launch,
    facts: Facts,
}

/// The program that a word names, and whether it is ours.
pub(super) fn program(word: &str) -> Option<(Named, bool)> {
    let found = word.contains('_').then(|| PROGRAM.captures(word))??;
    Some((found[2].parse().map_or(Named::AnotherTest, Named::Benchmark), &found[1] == "ferry"))
}

/// The place of the word that starts a benchmark, how many words that takes, and what it starts. It is the last such
/// word, because a launcher's option may have a value such as `osu_hosts`.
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
    /// Reads the words of one simple command. Without a launcher, the program has to be the first word that is no variable.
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

    fn read_arguments(&mut self, words: &[String]) {
        let (mut words, mut places) = (words.iter().map(String::as_str), Vec::new());
        while let Some(word) = words.next() {
            let Some(option) = word.strip_prefix('-') else {
                // Prose may follow the command.
                let word = word.trim_end_matches([',', '.', ':', ')']);
                match buffers::is_place(word) && word == word.to_uppercase() {
                    true => places.push(word),
                    false => self.is_understood = false,
                }
                continue;
            };
            let (letter, attached) =
                match option.strip_prefix('-').map(|long| long.split_once('=').unwrap_or((long, ""))) {
                    // OMB-Py's kind of array.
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

    /// All that it states, given the text of the variables that it ran with.
    pub(super) fn facts(&mut self, variables: String) -> Facts {
        let launch = std::mem::take(&mut self.launch);
        let hosts = launch.hosts().into_iter().filter(|host| !["localhost", "127.0.0.1"].contains(host)).join(" and ");
        // The title of mbw_mr has the number of pairs, and that of multi_lat may not.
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
