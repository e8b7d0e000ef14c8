//! The fuzz target for the control protocol between ranks: the handshake, the frame decoder, and a group's handling of
//! frames.
#![no_main]

use fastrand::Rng;
use ferrybench_bootstrap::fuzz::{run_input, seed_input};
use ferrybench_fuzz::{mutate, replace, with_heap_limit};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};

const DICTIONARY: &str = "Message|Ended|Finalize|Ok|Err|Usage|Unmet|Unavailable|Channel|ferrybench|size|host|boot|secs";
const ABORT_FRAMES: [&str; 4] = [
    r#"{"Ended":{"Died":{"rank":1,"how":"signal 9"}}}"#,
    r#"{"Ended":{"Failed":{"rank":1,"unavailable":true,"message":"no GPU"}}}"#,
    r#"{"Ended":{"Stalled":{"rank":1,"timeout":{"secs":60,"nanos":0}}}}"#,
    r#"{"Ended":{"Usage":"no such flag"}}"#,
];

fuzz_target!(init: ignore_broken_pipes(), |input: &[u8]| {
    let _ = with_heap_limit(|| run_input(input).map_err(|error| error.to_string()));
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let fresh = match random.u8(..100) {
        0 => Some(seed_input(random.u8(..))),
        1 => Some(
            [data[..size].trim_ascii_end(), b"\n", random.choice(ABORT_FRAMES).unwrap().as_bytes(), b"\n"].concat(),
        ),
        _ => None,
    };
    fresh
        .and_then(|fresh| replace(data, max_size, &fresh))
        .unwrap_or_else(|| mutate(data, size, max_size, &mut random, DICTIONARY))
});

/// Ignores SIGPIPE, as Rust's runtime does in a normal program. Here `main` comes from libFuzzer.
fn ignore_broken_pipes() {
    // SAFETY: SIG_IGN installs no handler, so no code runs in a signal context.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}
