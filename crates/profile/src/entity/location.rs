//! A position in the source code.

use stridescope_macros::Record;

use crate::{Module, Name};

/// A line of the user's code, or as much of it as is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Record)]
pub struct Location {
    pub file: Option<Name>,
    pub line: Option<u32>,
    pub function: Option<Name>,
    pub module: Option<Module>,
}

impl Location {
    pub const UNKNOWN: Self = Self { file: None, line: None, function: None, module: None };

    /// The function that ISPC's callback spends its time in.
    pub const ISPC_CALLBACK: &str = "ISPCInstrument";

    /// No symbol has such a name.
    const TRUNCATION_MARKER: &str = "[truncated]";

    /// The frame that stands for those that a stack lacks.
    pub fn create_truncation_marker() -> Self {
        Self { function: Some(Self::TRUNCATION_MARKER.into()), ..Self::UNKNOWN }
    }

    pub fn is_truncation_marker(&self) -> bool {
        self.module.is_none() && self.function.as_deref() == Some(Self::TRUNCATION_MARKER)
    }

    pub fn get_module_path(&self) -> Option<&str> {
        self.module.as_ref().map(Module::get_name)
    }

    /// Whether it has no line and no function, so that only addresses distinguish its instructions.
    pub fn is_nameless(&self) -> bool {
        self.line.is_none() && self.function.is_none()
    }

    /// Whether it is in ISPC's callback, whose work is not the program's.
    pub fn is_instrumentation(&self) -> bool {
        // The last is the crate of the static library of release 0.1.0, which programs and profiles still contain.
        const CRATES: [&str; 4] =
            ["stridescope_api::", "stridescope_protocol::", "stridescope_agent_cuda::", "stridescope_runtime::"];
        self.function.as_deref().is_some_and(|function| {
            function == Self::ISPC_CALLBACK || CRATES.iter().any(|prefix| function.starts_with(prefix))
        })
    }

    /// `file:line` without the directory, or else the function or the module.
    pub fn format_short_name(&self) -> String {
        match (&self.file, self.line, &self.function, &self.module) {
            (Some(file), Some(line), ..) => format!("{}:{line}", get_file_name(file)),
            (None, Some(line), Some(function), _) => format!("{function}:{line}"),
            (_, _, Some(function), _) => function.to_string(),
            (.., Some(module)) => get_file_name(&module.path).to_owned(),
            _ => "unknown code".to_owned(),
        }
    }
}

/// The last part of a path, or of an object's `path:line`.
pub fn get_file_name(path: &str) -> &str {
    if path.starts_with('[') { path } else { path.rsplit('/').next().unwrap_or(path) }
}

pub fn is_fortran_file(path: &str) -> bool {
    let extension = std::path::Path::new(path).extension().unwrap_or_default();
    matches!(extension.as_encoded_bytes(), [b'f' | b'F', ..] | b"cuf" | b"CUF")
}
