//! Describes this process's command line and its scheduler's job for the record.

use std::env;

use ferrybench_record::env_filter::WITHHELD;
use ferrybench_record::origin::{CommandRecord, SchedulerJob};
use ferrybench_record::text::sanitize;
use itertools::Itertools;

use crate::cli::osu_name;

/// The options whose values are withheld. A launcher's command can set any variable, so it can hold a secret too.
const SECRET_OPTIONS: [&str; 2] = ["--token", "--launch"];

/// Each scheduler and the variable with its job id. The first that is set counts: Flux and PALS can run inside the job
/// of another scheduler, whose id is the one in the site's accounting. Slurm can also set the variable of PBS.
const JOB_VARIABLES: [(&str, &str); 5] = [
    ("slurm", "SLURM_JOB_ID"),
    ("pbs", "PBS_JOBID"),
    ("lsf", "LSB_JOBID"),
    ("flux", "FLUX_JOB_ID"),
    ("pals", "PALS_APID"),
];

pub(crate) fn of_this_process() -> CommandRecord {
    let args = env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned());
    let line = command_line([osu_name::program_name()].into_iter().chain(args));
    CommandRecord { line, job: job(|name| env::var(name).ok()) }
}

fn command_line(args: impl Iterator<Item = String>) -> String {
    let mut follows_secret_option = false;
    let mut words = args.map(|arg| {
        let is_secret = std::mem::replace(&mut follows_secret_option, SECRET_OPTIONS.contains(&&*arg));
        match arg.split_once('=') {
            _ if is_secret => WITHHELD.into(),
            Some((name, _)) if SECRET_OPTIONS.contains(&name) => format!("{name}={WITHHELD}"),
            _ => shlex::try_quote(&arg).expect("an argument holds no NUL").into_owned(),
        }
    });
    words.join(" ")
}

fn job(variable: impl Fn(&str) -> Option<String>) -> Option<SchedulerJob> {
    JOB_VARIABLES.into_iter().find_map(|(scheduler, name)| {
        let id = Some(sanitize(&variable(name)?)).filter(|id| !id.is_empty())?;
        Some(SchedulerJob { scheduler: scheduler.into(), id })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_withheld_and_other_words_are_quoted() {
        let args = ["ferry", "--token", "a=1", "--nic", "x y", "--token=b", "--launch", "env KEY=c mpirun", "D"];
        let expected = "ferry --token (withheld) --nic 'x y' --token=(withheld) --launch (withheld) D";
        assert_eq!(command_line(args.map(String::from).into_iter()), expected);
    }

    #[test]
    fn the_outermost_scheduler_names_the_job() {
        for (assignments, expected) in [
            ("PBS_JOBID=8 SLURM_JOB_ID=7 FLUX_JOB_ID=f2", Some("slurm 7")),
            ("PALS_APID=5e-1f PBS_JOBID=7.server", Some("pbs 7.server")),
            ("SLURM_JOB_ID= LSB_JOBID=9", Some("lsf 9")),
            ("PALS_APID=99 FLUX_JOB_ID=ƒ2Tw", Some("flux ƒ2Tw")),
            ("PALS_APID=5e-1f", Some("pals 5e-1f")),
            ("HOME=/", None),
        ] {
            let variable = |name: &str| {
                assignments.split(' ').find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            assert_eq!(job(variable).map(|job| format!("{} {}", job.scheduler, job.id)).as_deref(), expected);
        }
    }
}
