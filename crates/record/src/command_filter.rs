//! Decides which parts of a launcher's command, and of text that may quote one, may be stored or printed.
//!
//! Any argument could be a secret, so the rule is that of [`env_filter`](crate::env_filter): a value is withheld unless
//! its option is on an allowlist or the value looks like an ordinary setting.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::env_filter::{SECRET_WORDS, WITHHELD, is_secret_name, is_setting, recorded_value, without_url_secrets};
use crate::patterns;

/// A regular expression for the names of all known launchers.
pub const LAUNCHERS: &str =
    r"mpirun(?:_rsh|\.[a-z0-9]+)?|mpiexec(?:\.[a-z0-9]+)?|orterun|prterun|srun|aprun|jsrun|lrun|ibrun|flux|torchrun";

patterns! {
    /// Options of launchers that are documented to select hosts, resources or a binding, or to name variables.
    ALLOWED_OPTION = r"(?x)^(?: -[ACHJfmwx] | --? (?:
        np | ppn | npernode | perhost | hosts? | (?:host|machine|rank|node)file | nodelist | exclude | iface | wdir | prefix
      | (?:map|rank)-by | bind-to | (?:cpu|gpu|mem)[-_]bind | distribution | hint | gres | gpus(?:-per-\w+)? | constraint
      | partition | account | qos | reservation | job-name | mpi | pmi | network | launcher(?:-exec)? | bootstrap
      | rdzv[-_](?:backend|endpoint) | master[-_]addr | (?:g|prte|pmix)?mca | export | g?env(?:list)? ))$";
    /// An option without an attached value. Any other word with one dash is taken for a letter and its value.
    OPTION = r"(?x)^(?: --[\w-]* | -\w? | -[a-z]+(?:-[a-z]+)+
        | -(?:g?env(?:all|none)|oversubscribe|verbose|nolocal|rr) )$";
    /// Options that take a name and a value as two arguments: Hydra's variables and Open MPI's parameters.
    VARIABLE_OPTION = r"^--?g?env$";
    MCA_OPTION = r"^--?(?:g|prte|pmix)?mca$";
    /// A launcher, a program that commonly wraps one, a path or a script.
    PROGRAM = &format!(r"(?x)^(?: {LAUNCHERS} | env | (?:ba)?sh | ssh | numactl | taskset | nice | timeout | stdbuf
        | singularity | apptainer | docker | podman | shifter | run | exec
        | \.{{0,2}}/[\w./-]* | [\w./-]+\.(?:sh|bash|py|sif|sqsh) )$");
    /// An argument that sets variables, as in `A=1` or `ALL,A=1,B=2`. Base64 text has `=` only at its end.
    SETS_VARIABLES = r"^(?:[A-Za-z_]\w*,)*[A-Za-z_]\w*=[^=]";
    /// The start of each assignment in such an argument.
    ASSIGNMENT = r"(?:^|[=,;\s])([A-Za-z_][\w.-]*)=";
    /// A variable and its value in a message, as an assignment or as Hydra's option. Messages also give other facts in
    /// the form `name=value`, so the name must be in the style of a variable or suggest a secret.
    QUOTED_VARIABLE = &format!(r"(?x) (?: \b ([A-Z][A-Z0-9]*_\w+) =
        | (?:^|[\s,;'\x22]) (\w* (?i:{SECRET_WORDS}) \w*) = | \B --?g?env \ + (\w+) [=\ ] ) ( '[^']*' | \S+ )");
    /// An option in any text, if its name suggests a secret, and its value. The value ends before any character that
    /// delimits JSON, CSV or HTML.
    QUOTED_SECRET_OPTION = &format!(r#"(?xi) ( (?:^|[^\w-]) --? [\w-]* (?:{SECRET_WORDS}) [\w-]* (?: = | \ + ) )
        (?: '[^'"\\\n,<]*' | [^\s'"\\,<]+ )"#);
}

/// Returns the arguments to store or print for a launcher's command, with [`WITHHELD`] for each value that may be a
/// secret.
pub fn recorded_arguments(arguments: &[String]) -> Vec<String> {
    let record = |(at, argument): (usize, &String)| match &arguments[..at] {
        [] => recorded_assignments(&without_secrets(argument)),
        [.., option, name] if VARIABLE_OPTION.is_match(option) && !name.contains('=') => recorded_value(name, argument),
        [.., option, name] if MCA_OPTION.is_match(option) => recorded_value(&format!("OMPI_MCA_{name}"), argument),
        // The `-p` of srun names a partition, whereas that of other programs may be a password.
        [before @ .., option] if option == "-p" && is_in_srun_options(before) => {
            recorded_option_value("--partition", argument)
        }
        [.., option] if may_take_value(option) && (is_secret_option(option) || !argument.starts_with('-')) => {
            recorded_option_value(option, argument)
        }
        _ if argument.starts_with('-') => recorded_option(argument),
        _ => recorded_option_value("", argument),
    };
    arguments.iter().enumerate().map(record).collect()
}

/// Returns another program's message, which may quote its command, as it may be stored or printed. It has no secrets
/// that [`without_secrets`] finds, and its variables follow the rule for the environment.
pub fn recorded_message(message: &str) -> String {
    let recorded = |found: &regex::Captures| {
        let (whole, [name, value]) = found.extract();
        [&whole[..whole.len() - value.len()], &recorded_value(name, value)].concat()
    };
    without_secrets(&QUOTED_VARIABLE.replace_all(message, recorded))
}

/// Returns a message of the launcher that was started with `arguments`, as it may be stored or printed. It follows
/// [`recorded_message`], and also has none of the values that [`recorded_arguments`] withholds.
pub fn recorded_launcher_message(arguments: &[String], message: &str) -> String {
    let longest_first = withheld_texts(arguments).into_iter().sorted_by_key(|(text, _)| Reverse(text.len()));
    // The general rules come first, because they need the names of variables, and the command may withhold such a name.
    longest_first.fold(recorded_message(message), |message, (text, to)| replace_words(&message, &text, &to))
}

/// Returns any text without the secrets of its URLs, and without the values of options whose names suggest a secret.
pub fn without_secrets(text: &str) -> String {
    without_url_secrets(&QUOTED_SECRET_OPTION.replace_all(text, format!("${{1}}{WITHHELD}")))
}

/// Returns each argument that has a withheld value, that value alone and its withheld parts. Each comes with the text
/// to put in its place.
fn withheld_texts(arguments: &[String]) -> Vec<(String, String)> {
    let mut texts = Vec::new();
    for (argument, recorded) in arguments.iter().zip(recorded_arguments(arguments)) {
        let value = recorded.split_once(WITHHELD).and_then(|(kept, _)| argument.strip_prefix(kept));
        let Some(value) = value.filter(|value| !value.is_empty()) else { continue };
        // The value may be a nested command, a list of variables or a URL, of which a message quotes only a part.
        let is_separator = |c: char| c.is_whitespace() || r#",;:@=?&|<>()'"\"#.contains(c);
        if value.contains(is_separator) {
            let parts = value.split(is_separator).filter(|part| !part.is_empty());
            texts.extend(withheld_texts(&["sh"].into_iter().chain(parts).map_into().collect_vec()));
        }
        texts.extend([(value.into(), WITHHELD.into()), (argument.clone(), recorded)]);
    }
    texts
}

/// Replaces `text` wherever it is not part of a longer word.
fn replace_words(message: &str, text: &str, replacement: &str) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    for (start, _) in message.match_indices(text) {
        let end = start + text.len();
        if !message[..start].ends_with(char::is_alphanumeric) && !message[end..].starts_with(char::is_alphanumeric) {
            result.extend([&message[copied..start], replacement]);
            copied = end;
        }
    }
    result + &message[copied..]
}

/// Returns whether only options and plain settings follow `srun` in `arguments`, so that no other program has begun.
fn is_in_srun_options(arguments: &[String]) -> bool {
    let last_word = arguments.iter().rfind(|word| !word.starts_with('-') && !is_setting(word));
    last_word.is_some_and(|word| word.rsplit('/').next() == Some("srun"))
}

fn may_take_value(argument: &str) -> bool {
    argument.starts_with('-') && !argument.contains('=')
}

fn is_secret_option(option: &str) -> bool {
    is_secret_name(&option.replace('-', "_"))
}

/// Returns an argument that starts with a dash, without an attached value that may be a secret.
fn recorded_option(argument: &str) -> String {
    let is_option = |name| OPTION.is_match(name) || ALLOWED_OPTION.is_match(name);
    match (argument.split_once('='), argument.split_at_checked(2)) {
        _ if is_option(argument) => argument.into(),
        (Some((option, value)), _) if is_option(option) => format!("{option}={}", recorded_option_value(option, value)),
        (_, Some((option, value))) if !is_secret_option(argument) => {
            format!("{option}{}", recorded_option_value(option, value))
        }
        _ => WITHHELD.into(),
    }
}

/// Returns the value to store for an option, or for a positional argument if `option` is empty.
fn recorded_option_value(option: &str, value: &str) -> String {
    // The characters of a nested command, and of a URL with a password or a query, are in no value that is needed.
    let is_allowed =
        ALLOWED_OPTION.is_match(option) && !value.contains(|c: char| c.is_whitespace() || "@?".contains(c));
    if is_secret_option(option) {
        WITHHELD.into()
    } else if is_allowed || SETS_VARIABLES.is_match(value) {
        recorded_assignments(value)
    } else if is_setting(value) || PROGRAM.is_match(value) {
        value.into()
    } else {
        WITHHELD.into()
    }
}

/// Withholds the rest of an argument from its first value that may be a secret, because that value may contain anything.
fn recorded_assignments(argument: &str) -> String {
    let mut assignments = ASSIGNMENT.captures_iter(argument).filter_map(|found| found.get(1)).peekable();
    while let Some(name) = assignments.next() {
        let start = name.end() + 1;
        let value = &argument[start..assignments.peek().map_or(argument.len(), |next| next.start() - 1)];
        // In the script of `sh -c`, a command follows the value.
        let has_command = value.contains(char::is_whitespace) && !is_setting(value);
        if has_command || recorded_value(name.as_str(), value) != value {
            return [&argument[..start], WITHHELD].concat();
        }
    }
    argument.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Splits a command in which `~` stands for a space within an argument.
    fn arguments_of(command: &str) -> Vec<String> {
        command.split(' ').map(|argument| argument.replace('~', " ")).collect()
    }

    fn recorded(command: &str) -> String {
        recorded_arguments(&arguments_of(command)).join(" ")
    }

    #[test]
    fn ordinary_commands_are_kept_whole() {
        for command in [
            "mpirun -np 2 --map-by=ppr:1:node:PE=4 -x UCX_TLS=rc -x",
            "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --host a:1,b:1 -x LD_PRELOAD",
            "/opt/ompi/bin/mpirun --mca pml ucx --mca btl ^openib --mca coll_hcoll_enable 0 -H a,b --hostfile hosts",
            "mpiexec.hydra -pmi-port -launcher ssh -launcher-exec on-node -hosts node-a,node-b -genvall -ppn 1 -n 2",
            "srun -N2 -n2 -wn[1-2] --mpi=pmix --export=ALL --cpu-bind=map_cpu:0,8 --gres gpu:h100:4 -t 10:00 -A lab",
            "env A=1 flux run -N 2 numactl --membind=0 apptainer exec --nv image.sif ./wrapper",
            "/usr/bin/srun -N2 -n 2 -p gpu",
            "mpirun -nolocal -rr",
            "torchrun --standalone --nproc-per-node 2 --no-python",
            "launch -- bash scripts/launch.sh",
        ] {
            assert_eq!(recorded(command), command);
        }
    }

    #[test]
    fn variables_follow_the_rule_for_the_environment() {
        for (command, expected) in [
            ("env API_TOKEN=ab,cd=5 mpirun -x A=hush", "env API_TOKEN=(withheld) mpirun -x A=(withheld)"),
            ("srun --export=ALL,UCX_TLS=rc,A=hush -n2", "srun --export=ALL,UCX_TLS=rc,A=(withheld) -n2"),
            (
                "mpiexec -genv A hush -env B 1 -genv C=hush -n 2",
                "mpiexec -genv A (withheld) -env B 1 -genv C=(withheld) -n 2",
            ),
            ("mpirun --mca x_y hush --mca x_key 1234", "mpirun --mca x_y (withheld) --mca x_key (withheld)"),
            (
                "srun --export=ALL,my-token=hush --mca=a.key=hush",
                "srun --export=ALL,my-token=(withheld) --mca=a.key=(withheld)",
            ),
            ("A=hush mpirun -xB=hush", "A=(withheld) mpirun -xB=(withheld)"),
            ("env NCCL_TOPO_FILE=https://ann:hush@host/x", "env NCCL_TOPO_FILE=(withheld)"),
        ] {
            assert_eq!(recorded(command), expected);
        }
    }

    #[test]
    fn any_other_value_is_withheld() {
        for (arguments, expected) in [
            ("--token hush -n 2", "--token (withheld) -n 2"),
            ("--password=hush mpirun", "--password=(withheld) mpirun"),
            ("--api-key 1234 --pass /hush --token --hush", "--api-key (withheld) --pass (withheld) --token (withheld)"),
            ("-p hush -phush -u ann:hush", "-p (withheld) -p(withheld) -u (withheld)"),
            ("-password 1234 -fpassword=1234 -é", "(withheld) (withheld) (withheld) -é"),
            ("srun sshpass -p hush", "srun (withheld) -p (withheld)"),
            ("--harmless aHVzaA== hush", "--harmless (withheld) (withheld)"),
            ("docker://ann:hush@registry/x --image=https://host/hush", "(withheld) --image=(withheld)"),
            ("--host ann:hush@host -H Bearer~hush", "--host (withheld) -H (withheld)"),
            ("-c mpirun~--token~hush~A=1", "-c (withheld)"),
            ("-c PATH=/bin~mpirun~-p~hush", "-c PATH=(withheld)"),
        ] {
            assert_eq!(recorded(&format!("launch {arguments}")), format!("launch {expected}"));
        }
    }

    #[test]
    fn a_message_loses_the_secrets_that_it_quotes() {
        for (message, expected) in [
            ("env: unrecognized option '--password=hush'", "env: unrecognized option '--password=(withheld)'"),
            ("+ run --auth-token 'hush hush' -n 2", "+ run --auth-token (withheld) -n 2"),
            ("MY_X=hush UCX_TLS=rc s3://hush@host", "MY_X=(withheld) UCX_TLS=rc s3://(withheld)@host"),
            ("PGPASSWORD=hush -x hf_token=hush rank=a", "PGPASSWORD=(withheld) -x hf_token=(withheld) rank=a"),
            ("+ run -genv A hush -env B 1 MY_X='hush hush'", "+ run -genv A (withheld) -env B 1 MY_X=(withheld)"),
            ("the host-key check failed for --host a", "the host-key check failed for --host a"),
        ] {
            assert_eq!(recorded_message(message), expected);
        }
    }

    #[test]
    fn a_launchers_message_loses_the_withheld_values_of_its_command() {
        for (command, message, expected) in [
            ("run -p hush -n 2", "+ login -p hush -n 2", "+ login -p (withheld) -n 2"),
            ("run -phush", "bad option -phush, or 'hush'", "bad option -p(withheld), or '(withheld)'"),
            ("env A=hush run", "cannot log in with hush.", "cannot log in with (withheld)."),
            ("run -p hush -q hush-more", "hush-more", "(withheld)"),
            ("sh -c mpirun~-p~'hush';~exit~1", "mpirun: bad value hush", "mpirun: bad value (withheld)"),
            ("sh -c env~PW='hush'~run", "+ env PW=hush run", "+ env (withheld)=(withheld) run"),
            ("srun --export=ALL,PW=hush,B=1", "cannot log in with hush", "cannot log in with (withheld)"),
            ("run oci://ann:hush@host", "bad password hush", "bad password (withheld)"),
            ("run --token hush,more", "+ run --token hush,more", "+ run --token (withheld),(withheld)"),
            ("docker run -e HF_TOKEN", "+ export HF_TOKEN=hush", "+ export (withheld)=(withheld)"),
            ("run -p slot --token=", "not enough slots", "not enough slots"),
            ("srun -p gpus --host node-a", "no partition gpus on node-a", "no partition gpus on node-a"),
        ] {
            assert_eq!(recorded_launcher_message(&arguments_of(command), message), expected);
        }
    }

    #[test]
    fn json_stays_valid_without_its_secrets() {
        let json = r#"{"a":"run --token hush","b":"--launch \"run --key=hush\"","c":"--token (withheld) D"}"#;
        assert_eq!(without_secrets(json), json.replace("hush", WITHHELD));
    }
}
