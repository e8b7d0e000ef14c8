//! Shows the progress of `ferry suite` and `ferry tune` on standard error: a bar on a terminal, and otherwise one line
//! for each run.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

pub(super) struct RunProgress(ProgressBar);

impl RunProgress {
    pub(super) fn new() -> Self {
        let style =
            ProgressStyle::with_template("{elapsed:>4} [{bar:30}] {pos}/{len} {wide_msg}").expect("a valid template");
        Self(ProgressBar::no_length().with_style(style.progress_chars("=> ")))
    }

    /// Shows that a run is starting, with at most `remaining` runs after it. The bar is not redrawn during the run,
    /// because that could take CPU time from a rank.
    pub(super) fn start(&self, name: &str, remaining: usize) {
        self.0.set_length(self.0.position() + 1 + remaining as u64);
        self.0.set_message(name.to_owned());
        self.0.force_draw();
    }

    /// Counts the current run as done. `elapsed` is `None` for a skipped run, which is not counted.
    pub(super) fn end(&self, elapsed: Option<Duration>) {
        let Some(elapsed) = elapsed else { return };
        self.0.inc(1);
        if self.0.is_hidden() {
            let (done, most) = (self.0.position(), self.0.length().unwrap_or_default());
            let _ = writeln!(io::stderr(), "[{done}/{most}] {}: {:.1} s", self.0.message(), elapsed.as_secs_f64());
        }
    }
}

impl Drop for RunProgress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
