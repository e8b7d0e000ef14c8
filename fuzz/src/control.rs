//! The control protocol: the door, the decoder, and what a group does with its frames.
#![no_main]

use fastrand::Rng;
use ferrybench_fuzz::{frugally, mutate, replace};
use ferrybench_ranks::fuzz::{play, sample};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

const WORDS: &str = "Message|Ended|Farewell|Ok|Err|Usage|Unmet|Unavailable|Channel|ferrybench|size|host|boot|secs";
const ENDINGS: [&str; 4] = [
    r#"{"Ended":{"Died":{"rank":1,"how":"signal 9"}}}"#,
    r#"{"Ended":{"Failed":{"rank":1,"unavailable":true,"message":"no GPU"}}}"#,
    r#"{"Ended":{"Stalled":{"rank":1,"timeout":{"secs":60,"nanos":0}}}}"#,
    r#"{"Ended":{"Usage":"no such flag"}}"#,
];

fuzz_target!(init: ignore_broken_pipes(), |input: &[u8]| {
    let _ = frugally(|| play(input).map_err(|error| error.to_string()));
});

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let fresh = match random.u8(..100) {
        0 => Some(sample(random.u8(..))),
        1 => Some([data[..size].trim_ascii_end(), b"\n", random.choice(ENDINGS).unwrap().as_bytes(), b"\n"].concat()),
        _ => None,
    };
    fresh.and_then(|fresh| replace(data, most, &fresh)).unwrap_or_else(|| mutate(data, size, most, &mut random, WORDS))
});

/// As a program does whose `main` is Rust's.
fn ignore_broken_pipes() {
    // SAFETY: it installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}
