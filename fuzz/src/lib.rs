//! Code that the fuzz targets share: mutators that preserve an input's structure, and checks on all printed output.

mod heap;
mod json;

use std::io;

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;

pub use self::heap::with_heap_limit;

/// Numbers at the limits of the numeric types and of the ranges that the parsers accept.
const NUMBERS: &str = "0 1 2 3 7 8 64 255 256 257 1000 1024 65535 65536 1048576 2147483648 4294967295 4294967296 \
    9007199254740993 9223372036854775807 9223372036854775808 18446744073709551615 -1 -9223372036854775808 0.0 -0.0 0.00 \
    0.01 0.5 2.5 16.0 99.9 100.0 999.5 1e-15 1e-9 999999999999999.00 1e15 1e19 1e300 1.7e308 -1.7e308 1e-300 5e-324";
/// Strings that the output formats have to escape or otherwise treat specially.
const SPECIAL_STRINGS: [&str; 10] =
    ["", " ", "\u{1b}[2J", "a\nb", "\r", "<script>", "=1;@", "é\u{301}字", "a and a", "\"|,"];

/// Mutates the first `size` bytes of `data` and returns the new size, which is at most `max_size`. `words` is the
/// target's dictionary, with `|` between its entries.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, random: &mut Rng, words: &str) -> usize {
    let changed = match (str::from_utf8(&data[..size]), random.u8(..8)) {
        (Ok(text), 1..) => json::mutate(text, random, words).or_else(|| mutate_lines(text, random, words)),
        _ => None,
    };
    changed
        .and_then(|text| replace(data, max_size, text.as_bytes()))
        .unwrap_or_else(|| fuzzer_mutate(data, size, max_size))
}

/// Replaces the input in `data` with `new` and returns the new size. Returns `None` if `new` is longer than `max_size`.
pub fn replace(data: &mut [u8], max_size: usize, new: &[u8]) -> Option<usize> {
    data[..max_size].get_mut(..new.len())?.copy_from_slice(new);
    Some(new.len())
}

/// Deletes, duplicates, swaps or edits lines. Returns `None` for about a third of the calls, which leaves those inputs
/// to libFuzzer's own mutator.
fn mutate_lines(text: &str, random: &mut Rng, words: &str) -> Option<String> {
    let mut lines: Vec<_> = text.split('\n').map(String::from).collect();
    let [at, other] = [(); 2].map(|()| random.usize(..lines.len()));
    match random.u8(..12) {
        0 => drop(lines.drain(at.min(other)..at.max(other))),
        1 => lines.insert(at, lines[other].clone()),
        2 => lines.swap(at, other),
        3 => lines[at] = replace_run(&lines[at], char::is_alphabetic, &random_word(random, words), random)?,
        4..8 => {
            let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
            let line = json::mutate(&lines[at], random, words);
            lines[at] = line.or_else(|| replace_run(&lines[at], is_numeric, edge_number(random), random))?;
        }
        _ => return None,
    }
    Some(lines.join("\n"))
}

/// Replaces a random run of characters that satisfy `is_part` with `new`. In a padded table column, `new` is
/// right-aligned to the old width.
fn replace_run(line: &str, is_part: fn(char) -> bool, new: &str, random: &mut Rng) -> Option<String> {
    let starts = line.match_indices(is_part).map(|(at, _)| at).filter(|&at| !line[..at].ends_with(is_part));
    let (before, rest) = line.split_at(random.choice(starts.collect::<Vec<_>>())?);
    let after = rest.trim_start_matches(is_part);
    let width = if before.ends_with("  ") { rest.len() - after.len() } else { 0 };
    Some(format!("{before}{new:>width$}{after}"))
}

fn edge_number(random: &mut Rng) -> &'static str {
    random.choice(NUMBERS.split_whitespace().collect::<Vec<_>>()).unwrap()
}

fn random_word(random: &mut Rng, words: &str) -> String {
    match random.u8(..16) {
        0 => "é".repeat(random.usize(..600)),
        1..5 => random.choice(SPECIAL_STRINGS).unwrap().into(),
        _ => random.choice(words.split('|').collect::<Vec<_>>()).unwrap().into(),
    }
}

/// Returns the text that `write` produces. Panics if it fails or writes invalid UTF-8.
#[track_caller]
pub fn capture_output(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// Checks all text that is produced from one fuzz input.
pub struct OutputChecker {
    /// The spellings of non-finite numbers that the output must not contain. Those that occur in the input are left
    /// out.
    non_finite_words: Vec<&'static str>,
}

impl OutputChecker {
    /// Creates the checker for the output of `input`.
    pub fn for_input(input: &[u8]) -> Self {
        // Only letters are compared, because the input may be in UTF-16 or have color codes inside a word.
        let letters: String = input.iter().map(|&byte| char::from(byte)).filter(char::is_ascii_alphabetic).collect();
        let letters = letters.to_ascii_lowercase();
        Self {
            non_finite_words: ["NaN", "inf"]
                .into_iter()
                .filter(|word| !letters.contains(&word.to_lowercase()))
                .collect(),
        }
    }

    /// Panics if `text` contains a control character other than a newline, or a NaN or an infinity.
    #[track_caller]
    pub fn check(&self, text: &str) {
        for line in text.split('\n') {
            assert!(!line.contains(char::is_control), "a control character in {line:?}");
            let mut words = line.split(|c: char| !c.is_ascii_alphabetic());
            assert!(!words.any(|word| self.non_finite_words.contains(&word)), "no number in {line:?}");
        }
    }
}
