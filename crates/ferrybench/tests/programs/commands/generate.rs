//! Tests of the man pages and shell completions from `ferry generate`, and that the manual mentions every option.

use std::fs;
use std::path::Path;

use regex::Regex;

use crate::support::ferry;

/// Returns the subcommands that `ferry --help` lists, except `help`.
fn subcommands() -> Vec<String> {
    let (help, name) = (ferry("ferry --help").exits(0).stdout, Regex::new(r"(?m)^  ([a-z_]+)  ").unwrap());
    name.captures_iter(&help).map(|found| found[1].into()).filter(|name| name != "help").collect()
}

/// Returns the long options that a subcommand's `--help` lists.
fn options(subcommand: &str) -> Vec<String> {
    let (help, option) =
        (ferry(&format!("ferry {subcommand} --help")).exits(0).stdout, r"(?m)^ +(?:-\w, )?(--[a-z-]+)");
    Regex::new(option).unwrap().captures_iter(&help).map(|found| found[1].into()).collect()
}

#[test]
fn every_option_is_in_its_man_page_and_in_the_docs() {
    // A packed copy of the tests has no docs beside it.
    let docs = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/commands.md")).ok();
    let (run, subcommands) = (ferry("ferry generate --out share").exits(0), subcommands());
    assert!(subcommands.len() > 10);
    for subcommand in subcommands {
        let page = run.file(&format!("share/man/man1/ferry-{subcommand}.1")).replace(r"\-", "-");
        for option in options(&subcommand) {
            assert!(page.contains(&option), "the page of {subcommand} lacks {option}");
            assert!(docs.as_ref().is_none_or(|docs| docs.contains(&option)), "the docs lack {subcommand} {option}");
        }
    }
    assert!(run.file("share/man/man1/ferry_bw.1").contains("as osu_bw"));
}

#[test]
fn bash_completes_subcommands_options_and_values() {
    let mut run = ferry("ferry generate --out share").exits(0);
    for (line, completion) in [
        ("ferry comp", "compare"),
        ("ferry suite --rep", "--repeat"),
        ("ferry_bw --buffer-num m", "multiple"),
        ("ferry_latency --transport resi", "resident"),
    ] {
        let script = r#"COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); . "share/bash-completion/completions/$1"
            "_$1" "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        let mut bash = run.then("/usr/bin/env bash -c");
        bash.command.args([script, "bash"]).args(line.split(' '));
        run = bash.exits(0);
        assert_eq!(run.stdout.trim(), completion);
    }
}
