//! Command-line options as pairs of name and value. Ranks compare their options in this form, and the tools use it to
//! build the arguments of their child processes.

use std::ffi::OsString;

/// The name of an option, and its value if it is set.
pub(crate) type NamedOption = (&'static str, Option<String>);

pub(crate) fn option(name: &'static str, value: Option<impl ToString>) -> NamedOption {
    (name, value.map(|value| value.to_string()))
}

/// Returns `first`, followed by each option that is set, as `--name=value`.
pub(crate) fn to_args(first: &[&str], options: impl IntoIterator<Item = NamedOption>) -> Vec<OsString> {
    let options = options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?).into()));
    first.iter().map(OsString::from).chain(options).collect()
}
