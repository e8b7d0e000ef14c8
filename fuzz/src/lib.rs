//! What the targets share: changes that keep an input's structure, and what must hold of all that is printed.

mod heap;
mod json;

use std::io;

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;

pub use self::heap::frugally;

/// At the edges of types, and of what the readers take.
const NUMBERS: &str = "0 1 2 3 7 8 64 255 256 257 1000 1024 65535 65536 1048576 2147483648 4294967295 4294967296 \
    9007199254740993 9223372036854775807 9223372036854775808 18446744073709551615 -1 -9223372036854775808 0.0 -0.0 0.00 \
    0.01 0.5 2.5 16.0 99.9 100.0 999.5 1e-15 1e-9 999999999999999.00 1e15 1e19 1e300 1.7e308 -1.7e308 1e-300 5e-324";
/// Text that the outputs have to take care with.
const HAZARDS: [&str; 10] = ["", " ", "\u{1b}[2J", "a\nb", "\r", "<script>", "=1;@", "é\u{301}字", "a and a", "\"|,"];

/// Changes the first `size` bytes of `data`, and returns their new number. `words` are texts that mean something to the
/// target, with `|` between them.
pub fn mutate(data: &mut [u8], size: usize, most: usize, random: &mut Rng, words: &str) -> usize {
    let changed = match (str::from_utf8(&data[..size]), random.u8(..8)) {
        (Ok(text), 1..) => json::mutate(text, random, words).or_else(|| mutate_lines(text, random, words)),
        _ => None,
    };
    changed.and_then(|text| replace(data, most, text.as_bytes())).unwrap_or_else(|| fuzzer_mutate(data, size, most))
}

/// Puts `new` in the place of an input and returns its length, if it is at most so long.
pub fn replace(data: &mut [u8], most: usize, new: &[u8]) -> Option<usize> {
    data[..most].get_mut(..new.len())?.copy_from_slice(new);
    Some(new.len())
}

/// Leaves every third input to libFuzzer.
fn mutate_lines(text: &str, random: &mut Rng, words: &str) -> Option<String> {
    let mut lines: Vec<_> = text.split('\n').map(String::from).collect();
    let [at, other] = [(); 2].map(|()| random.usize(..lines.len()));
    match random.u8(..12) {
        0 => drop(lines.drain(at.min(other)..at.max(other))),
        1 => lines.insert(at, lines[other].clone()),
        2 => lines.swap(at, other),
        3 => lines[at] = replace_run(&lines[at], char::is_alphabetic, &word(random, words), random)?,
        4..8 => {
            let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
            let line = json::mutate(&lines[at], random, words);
            lines[at] = line.or_else(|| replace_run(&lines[at], is_numeric, number(random), random))?;
        }
        _ => return None,
    }
    Some(lines.join("\n"))
}

/// With `new` for one of the runs of such characters, in the same columns if it fits.
fn replace_run(line: &str, is_part: fn(char) -> bool, new: &str, random: &mut Rng) -> Option<String> {
    let starts = line.match_indices(is_part).map(|(at, _)| at).filter(|&at| !line[..at].ends_with(is_part));
    let (before, rest) = line.split_at(random.choice(starts.collect::<Vec<_>>())?);
    let after = rest.trim_start_matches(is_part);
    let width = if before.ends_with("  ") { rest.len() - after.len() } else { 0 };
    Some(format!("{before}{new:>width$}{after}"))
}

fn number(random: &mut Rng) -> &'static str {
    random.choice(NUMBERS.split_whitespace().collect::<Vec<_>>()).unwrap()
}

fn word(random: &mut Rng, words: &str) -> String {
    match random.u8(..16) {
        0 => "é".repeat(random.usize(..600)),
        1..5 => random.choice(HAZARDS).unwrap().into(),
        _ => random.choice(words.split('|').collect::<Vec<_>>()).unwrap().into(),
    }
}

/// What `write` writes, which has to succeed.
#[track_caller]
pub fn written(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// Stands for whoever reads what is made of one input.
pub struct Audience {
    /// The ways to spell what is no number, but for those that the input has itself.
    non_numbers: Vec<&'static str>,
}

impl Audience {
    /// For the output of this input.
    pub fn of(input: &[u8]) -> Self {
        // The letters alone, as they may be in UTF-16, or have colours between them.
        let letters: String = input.iter().map(|&byte| char::from(byte)).filter(char::is_ascii_alphabetic).collect();
        let letters = letters.to_ascii_lowercase();
        Self {
            non_numbers: ["NaN", "inf"].into_iter().filter(|word| !letters.contains(&word.to_lowercase())).collect(),
        }
    }

    /// Panics if the text could steer a terminal, or has a figure that is no number.
    #[track_caller]
    pub fn show(&self, text: &str) {
        for line in text.split('\n') {
            assert!(!line.contains(char::is_control), "a control character in {line:?}");
            let mut words = line.split(|c: char| !c.is_ascii_alphabetic());
            assert!(!words.any(|word| self.non_numbers.contains(&word)), "no number in {line:?}");
        }
    }
}
