//! End-to-end tests of reading, analysis and reporting. Each loads text and checks the CSV, verdicts or reports.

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
