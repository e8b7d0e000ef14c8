//! Uses the C compiler to check the struct layouts and constants of the verbs bindings against the system's header.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use ferrybench_bindings::verbs::abi::{CONSTANTS, Extent, LAYOUTS};

#[test]
#[ignore = "needs infiniband/verbs.h; scripts/test-environments runs it"]
fn headers_agree_with_every_size_offset_and_constant() {
    let mut program = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    let mut require = |claim: String| writeln!(program, "_Static_assert({claim}, \"\");").unwrap();
    for (name, extent, size, fields) in LAYOUTS {
        let relation = match extent {
            Extent::Whole => "==",
            Extent::Partial => ">=",
            Extent::Roomy => "<=",
        };
        require(format!("sizeof(struct {name}) {relation} {size}"));
        for (field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
            let union = if *name == "ibv_send_wr" && ["remote_addr", "rkey"].contains(field) { "wr.rdma." } else { "" };
            require(format!("offsetof(struct {name}, {union}{field}) == {offset}"));
            require(format!("sizeof(((struct {name} *)0)->{union}{field}) == {size}"));
        }
    }
    CONSTANTS.iter().for_each(|(name, value)| require(format!("{name} == {value}")));

    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("layout.c"), program).unwrap();
    let compiled = Command::new("cc").args(["-fsyntax-only", "layout.c"]).current_dir(&directory).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}
