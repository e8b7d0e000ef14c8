//! Enforces the API contracts of the emulated libraries.

/// Aborts the process under test unless `condition` holds. `rule` states the part of the API contract that it tests.
pub(crate) fn check_contract(condition: bool, rule: &str) {
    if !condition {
        eprintln!("the contract of an emulated library is broken: {rule}");
        std::process::abort();
    }
}
