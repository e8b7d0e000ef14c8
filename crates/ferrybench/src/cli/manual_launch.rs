//! Starting two ranks by hand, without a launcher: the options `--listen`, `--connect` and `--token`, and the command
//! that rank 0 prints for rank 1.

use std::env;
use std::net::SocketAddr;

use clap::builder::NonEmptyStringValueParser;
use ferrybench_bootstrap::{ManualRole, TOKEN_VARIABLE, Token};
use itertools::Itertools;

use super::values;
use crate::shutdown::note;

const HEADING: &str = "Starting two ranks by hand, without a launcher";
/// The options that are left out of the command for rank 1. Each takes a value.
const LISTENER_ONLY_OPTIONS: [&str; 5] = ["--listen", "--token", "--json", "--csv", "--expect"];

/// The options for starting two ranks by hand.
#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub(crate) struct ManualLaunchArgs {
    /// Run as rank 0, and wait for rank 1 on this address
    #[arg(long, value_name = "ADDR:PORT", value_parser = values::socket_address, help_heading = HEADING)]
    listen: Option<String>,
    /// Run as rank 1, and connect to rank 0 at this address
    #[arg(long, value_name = "ADDR:PORT", value_parser = values::socket_address, help_heading = HEADING)]
    #[arg(conflicts_with = "listen")]
    connect: Option<String>,
    /// Shared secret that authenticates the two ranks [default: FERRY_TOKEN if set; otherwise rank 0 generates one]
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new(), help_heading = HEADING)]
    token: Option<String>,
}

impl ManualLaunchArgs {
    /// Returns whether this process listens or connects, or `None` if neither option was given.
    pub(crate) fn role(&self) -> Option<ManualRole> {
        self.listen.clone().map(ManualRole::Listen).or(self.connect.clone().map(ManualRole::Connect))
    }

    pub(crate) fn connects(&self) -> bool {
        self.connect.is_some()
    }

    /// Returns the token from `--token`, or otherwise from `FERRY_TOKEN`.
    pub(crate) fn token(&self) -> Option<Token> {
        let variable = env::var_os(TOKEN_VARIABLE).filter(|token| !token.is_empty());
        self.token.clone().or(variable.map(|token| token.to_string_lossy().into())).map(Token::new)
    }
}

/// Prints the command that starts rank 1. Only a `generated` token is printed: the user's own token must stay out of
/// logs.
pub(crate) fn print_connect_command(address: SocketAddr, generated: Option<&Token>) {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let address =
        if address.ip().is_unspecified() { format!("{host}:{}", address.port()) } else { address.to_string() };
    let command = connect_command(env::args_os().map(|arg| arg.to_string_lossy().into()), &address);
    note(&match generated {
        Some(token) => format!("waiting for the other side:\n    {TOKEN_VARIABLE}={} {command}", token.expose_secret()),
        None => format!("waiting for the other side, with the same token:\n    {command}"),
    });
}

/// Converts the listener's command line into a shell-quoted command that connects to `address`.
fn connect_command(mut args: impl Iterator<Item = String>, address: &str) -> String {
    let mut kept = Vec::new();
    while let Some(arg) = args.next() {
        let name = arg.split('=').next().unwrap_or_default();
        if name == "--listen" {
            kept.extend(["--connect".into(), address.into()]);
        }
        if !LISTENER_ONLY_OPTIONS.contains(&name) {
            kept.push(arg);
        } else if name == arg {
            args.next();
        }
    }
    kept.iter().map(|arg| shlex::try_quote(arg).expect("an argument holds no NUL")).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connect_command_keeps_and_quotes_the_listeners_arguments() {
        let args = ["ferry_bw", "--json", "r.json", "--listen=[::]:0", "--token", "s", "--nic", "$(x); y", "D", "H"];
        let command = connect_command(args.map(String::from).into_iter(), "[::1]:7000");
        let expected = ["ferry_bw", "--connect", "[::1]:7000", "--nic", "$(x); y", "D", "H"];
        assert!(shlex::split(&command).unwrap() == expected && command.contains("'$(x); y'"), "{command}");
    }
}
