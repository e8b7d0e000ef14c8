//! Assertions on the output, exit status and files of a command that has ended.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use super::{TestCommand, ferry};

/// The output, exit status and working directory of a command that has ended.
pub(crate) struct FinishedCommand {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) dir: TempDir,
    pub(crate) code: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(super) line: String,
}

impl FinishedCommand {
    /// Asserts the exit code. `None` means that a signal killed the process. [`TestCommand::exits`] starts a command,
    /// waits for it and calls this.
    #[track_caller]
    pub(crate) fn assert_exit_code(self, code: Option<i32>) -> Self {
        assert_eq!(self.code, code, "{}\n{}{}", self.line, self.stdout, self.stderr);
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub(crate) fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{}: expected `{text}` in\n{}", self.line, self.stderr);
        self
    }

    /// Asserts that standard output contains `text`.
    #[track_caller]
    pub(crate) fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "{}: expected `{text}` in\n{}", self.line, self.stdout);
        self
    }

    /// Asserts that standard output is empty, and that standard error has exactly one error and contains `cause`.
    #[track_caller]
    pub(crate) fn fails_with(self, cause: &str) -> Self {
        assert_eq!((self.stdout.as_str(), self.stderr.matches("error:").count()), ("", 1), "{}", self.line);
        self.stderr_has(cause)
    }

    /// Builds another command that runs in the same working directory.
    pub(crate) fn then(self, line: &str) -> TestCommand {
        let mut next = ferry(line);
        next.dir = self.dir;
        next.command.current_dir(&next.dir);
        next
    }

    /// Returns the lines of standard output that do not start with `#`, split into columns.
    pub(crate) fn rows(&self) -> Vec<Vec<&str>> {
        self.stdout.lines().filter(|line| !line.starts_with('#')).map(|row| row.split_whitespace().collect()).collect()
    }

    /// Returns the message size of each printed row, in bytes.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.rows().iter().map(|row| row[0].parse().unwrap()).collect()
    }

    pub(crate) fn file(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    pub(crate) fn json(&self, file: &str) -> Value {
        serde_json::from_str(&self.file(file)).unwrap()
    }

    /// Returns one string for each item of a top-level array of a JSON file, such as `runs`. The string holds the
    /// values at the JSON `pointers`, separated by spaces and without quotes.
    pub(crate) fn json_fields(&self, file: &str, list: &str, pointers: &[&str]) -> Vec<String> {
        let record = self.json(file);
        let item =
            |item: &Value| pointers.iter().map(|field| item.pointer(field).unwrap().to_string()).collect::<Vec<_>>();
        record[list].as_array().unwrap().iter().map(|each| item(each).join(" ").replace('"', "")).collect()
    }

    /// Returns the first run (one sweep over the message sizes) in the file that `--json r.json` wrote.
    pub(crate) fn recorded_run(&self) -> Value {
        self.json("r.json")["runs"][0].take()
    }
}
