//! Exports the programs' symbols, so that an MPI library's calls to `PMIx_Abort` and `_exit` reach our definitions.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-bins=-rdynamic");
}
