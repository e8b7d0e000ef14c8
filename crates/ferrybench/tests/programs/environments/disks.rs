//! Tests with small or full file systems. Mounting them needs the privileges of the `nodes` environment.

use crate::support::{TestCommand, ferry, program};

/// Builds a command that runs a shell script in a new mount namespace, with the path of `ferry` as `$0`.
fn in_mount_namespace(script: &str) -> TestCommand {
    let mut shell = ferry("/usr/bin/env unshare --mount sh -ec");
    shell.command.arg(script).arg(program("ferry"));
    shell
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_small_dev_shm_does_not_limit_the_message_size() {
    let script = r#"mount -t tmpfs -o size=64M small /dev/shm; "$0" bibw -c -u 0 -W 1 -m 128M:128M -i 1 -x 0"#;
    assert_eq!(in_mount_namespace(script).exits(0).stdout_has("Pass").sizes(), [128 << 20]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_full_disk_is_reported_and_leaves_a_valid_record() {
    let script = r#"mkdir disk; mount -t tmpfs -o size=16k small disk
        trap 'cp -a disk/. .' EXIT; "$0" bw -i 2 --json disk/r.json"#;
    let run = in_mount_namespace(script).exits(4).stderr_has("cannot write disk/r.json: No space left on device");
    assert_eq!(run.rows().len(), 23);
    assert_eq!(run.json_fields("r.json", "runs", &["/complete", "/rows/0/size"]), ["false 1"]);
    assert_eq!(run.dir.path().read_dir().unwrap().count(), 2, "no temporary file is left");
}
