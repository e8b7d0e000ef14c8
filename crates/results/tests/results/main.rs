//! Results from end to end: text in, and CSV, verdicts or plots out.

mod broken_runs;
mod comparing;
mod expecting;
mod explaining;
mod formats;
mod headroom;
mod hunts;
mod logs;
mod matching;
mod matrices;
mod properties;
mod real_noise;
mod reporting;
mod simulation;
mod spreadsheets;
mod support;
