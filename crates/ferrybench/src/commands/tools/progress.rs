//! Progress bars on standard error. A bar is drawn only on a terminal, and is cleared when it is dropped.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// Returns a bar of `length` steps. `suffix` is the indicatif template of the text after it.
pub(super) fn bar(length: u64, suffix: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(&format!("{{elapsed:>4}} [{{bar:30}}] {suffix}")).expect("a valid template");
    ProgressBar::new(length).with_style(style.progress_chars("=> "))
}

/// The progress of `ferry suite` and `ferry tune`: a bar on a terminal, and otherwise one line for each run.
pub(super) struct RunProgress(pub(super) ProgressBar);

impl RunProgress {
    pub(super) fn new() -> Self {
        Self(bar(0, "{pos}/{len} {wide_msg}"))
    }

    /// Shows that a run is starting, with at most `remaining` runs after it. The bar is not redrawn during the run,
    /// because that could take CPU time from a rank.
    pub(super) fn start(&self, name: &str, remaining: usize) {
        self.0.set_length(self.0.position() + 1 + remaining as u64);
        self.0.set_message(name.to_owned());
        self.0.force_draw();
    }

    /// Counts the current run as done. A skipped run is not counted.
    pub(super) fn end(&self, elapsed: Duration) {
        self.0.inc(1);
        if self.0.is_hidden() {
            let (done, most) = (self.0.position(), self.0.length().unwrap_or_default());
            let _ = writeln!(io::stderr(), "[{done}/{most}] {}: {:.1} s", self.0.message(), elapsed.as_secs_f64());
        }
    }
}
