//! Small file systems, which only a lab may mount.

use crate::support::{Ferry, ferry, program};

/// A script in a mount namespace of its own, where `$0` is `ferry`.
fn mounting(script: &str) -> Ferry {
    let mut shell = ferry("/usr/bin/env unshare --mount sh -ec");
    shell.command.arg(script).arg(program("ferry"));
    shell
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_containers_small_dev_shm_limits_nothing() {
    let script = r#"mount -t tmpfs -o size=64M small /dev/shm; "$0" bibw -c -u 0 -W 1 -m 128M:128M -i 1 -x 0"#;
    assert_eq!(mounting(script).exits(0).prints("Pass").sizes(), [128 << 20]);
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_disk_that_fills_is_named_and_holds_no_half_of_a_record() {
    let script = r#"mkdir disk; mount -t tmpfs -o size=16k small disk
        trap 'cp -a disk/. .' EXIT; "$0" bw -i 2 --json disk/r.json"#;
    let run = mounting(script).exits(4).says("cannot write disk/r.json: No space left on device");
    assert_eq!(run.rows().len(), 23);
    assert_eq!(run.listed("r.json", "runs", &["/complete", "/rows/0/size"]), ["false 1"]);
    assert_eq!(run.folder.path().read_dir().unwrap().count(), 2, "no temporary file is left");
}
