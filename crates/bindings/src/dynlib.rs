//! A macro that declares the function table of a shared library that is loaded at run time.

/// A symbol that only the emulated and mock libraries of the tests export.
pub(crate) const EMULATOR_SYMBOL: &str = "ferrybench_stand_in";

/// Declares a struct of C function pointers, with a `bind` function that looks them up in a library. `bind` fails with
/// the name of the first required function that is missing. The library is never unloaded.
macro_rules! functions {
    (
        struct $table:ident;
        required { $(fn $name:ident($($parameter:ty),*) $(-> $result:ty)?;)* }
        optional { $(fn $optional:ident($($optional_parameter:ty),*) -> $optional_result:ty;)* }
    ) => {
        #[derive(Clone, Copy)]
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
            $(pub(super) $optional: Option<unsafe extern "C" fn($($optional_parameter),*) -> $optional_result>,)*
            pub(super) is_emulated: bool,
        }

        impl $table {
            fn bind(library: libloading::Library) -> std::result::Result<Self, &'static str> {
                let library = std::mem::ManuallyDrop::new(library);
                // SAFETY: the signatures match the library's header, and the library stays loaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)*
                        $($optional: library.get(stringify!($optional)).ok().map(|function| *function),)*
                        is_emulated: library.get::<*const u8>($crate::dynlib::EMULATOR_SYMBOL).is_ok(),
                    })
                }
            }
        }
    };
}
pub(crate) use functions;

/// Returns the dynamic loader's own error message, which names the file that it could not load.
pub(crate) fn loader_error_text(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Returns the text of a C string that a library has written into an array.
pub(crate) fn c_string(bytes: &[u8]) -> String {
    std::ffi::CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}
