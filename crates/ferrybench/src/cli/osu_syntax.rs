//! Rewrites the parts of OSU's command-line syntax that clap cannot parse, and rejects unsupported OSU options.

use std::ffi::OsString;

use itertools::Itertools;

/// The OSU options that ferrybench does not support: the short name, the long name, and the reason or an alternative.
const UNSUPPORTED: [(char, &str, &str); 4] = [
    ('D', "ddt", "messages are contiguous"),
    ('G', "graph", "--json keeps a histogram of every size"),
    ('P', "papi", "no hardware counters are read"),
    ('I', "session", "MPI is started by MPI_Init"),
];

/// Expands abbreviated long options and attaches the percentiles to `-z`. Fails on an unsupported OSU option.
pub(crate) fn translate(command: &clap::Command, args: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let mut translated: Vec<OsString> = Vec::new();
    for arg in args {
        let Some(text) = arg.to_str() else {
            translated.push(arg);
            continue;
        };
        // Split combined short options such as `-cz` into `-c` and `-z`. Only a leading -c is split off. OSU's `-clog`
        // is left whole, so that it is rejected below.
        let text = match text.strip_prefix("-c").filter(|rest| !rest.is_empty() && !rest.starts_with("log")) {
            Some(rest) => {
                translated.push("-c".into());
                &format!("-{rest}")
            }
            None => text,
        };
        let is_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit() || c == '.');
        // The argument after -z is its value only if it is a number. In `-z D D` it is a buffer location.
        if is_number(text) && translated.pop_if(|last| last == "-z" || last == "--tail-lat").is_some() {
            translated.push(format!("--tail-lat={text}").into());
            continue;
        }
        let text = match text.strip_prefix("-z") {
            Some(percentiles) if is_number(percentiles) => format!("--tail-lat={percentiles}"),
            _ => expand_abbreviation(command, text),
        };
        reject_unsupported(&text)?;
        translated.push(text.into());
    }
    Ok(translated)
}

fn long_name(arg: &str) -> Option<&str> {
    arg.strip_prefix("--")?.split('=').next().filter(|name| !name.is_empty())
}

/// Expands `arg` if it is an unambiguous abbreviation of an OSU long option of `command`. Those are the options that also have a
/// short name. No others may be abbreviated, so that a new option cannot make an abbreviation in a script ambiguous.
fn expand_abbreviation(command: &clap::Command, arg: &str) -> String {
    let Some(prefix) = long_name(arg) else { return arg.into() };
    let applicable = command.get_arguments().filter(|option| !option.is_hide_set());
    let supported = applicable.filter_map(|option| option.get_short().and(option.get_long()));
    let names = supported.chain(["help"]).chain(UNSUPPORTED.map(|(_, name, _)| name));
    names.filter(|name| name.starts_with(prefix)).exactly_one().map_or(arg.into(), |name| arg.replacen(prefix, name, 1))
}

fn reject_unsupported(arg: &str) -> Result<(), String> {
    if arg.starts_with("-clog") || arg.starts_with("--validation=log") {
        return Err("OSU's -clog is not supported: -c names each mismatch, and --json keeps it".into());
    }
    let letter = arg.strip_prefix('-').and_then(|rest| rest.chars().next());
    match UNSUPPORTED.into_iter().find(|&(short, long, _)| letter == Some(short) || long_name(arg) == Some(long)) {
        Some((short, long, why)) => Err(format!("OSU's -{short} (--{long}) is not supported: {why}")),
        None => Ok(()),
    }
}
