//! A macro that declares regular expressions as statics, each compiled on first use.

/// Declares each `NAME = "pattern";` as a static regular expression.
#[macro_export]
macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:expr;)*) => {
        $($(#[$doc])* static $name: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("a valid pattern"));)*
    };
}
