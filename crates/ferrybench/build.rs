//! Links the programs with `-rdynamic`, so that an MPI library's calls to `PMIx_Abort` and `_exit` resolve to
//! ferrybench's own definitions.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-bin=ferry=-rdynamic");
}
