//! What ferrybench's own hot paths cost. `cargo bench -- clock` picks some by name.
#![allow(missing_docs)]

mod clock;
mod copies;
mod histogram;
mod patterns;
mod readers;
mod rings;

// These are private to their crates.
#[path = "../crates/transport/src/protocols/ring.rs"]
mod ring;
#[path = "../crates/harness/src/timer.rs"]
mod timer;

use criterion::{criterion_group, criterion_main};

criterion_group!(all, clock::bench, histogram::bench, rings::bench, copies::bench, patterns::bench, readers::bench);
criterion_main!(all);
