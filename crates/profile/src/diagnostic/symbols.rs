//! Diagnostics about symbols and source files.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Fraction;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SymbolDiagnostic {
    /// A binary or library could not be read.
    ModuleUnreadable { module: ModuleTime, reason: String },
    /// A library's time has no caller in the user's code.
    NoUserCaller { module: ModuleTime },
    /// A module was built without `-g`.
    NoDebugInfo { module: ModuleTime },
    /// A module has no symbol table.
    ModuleStripped { module: ModuleTime },
    /// A module was read only in part.
    IncompleteSymbols { paths: Vec<String>, reason: ReadFailure },
    /// Large arrays were accessed whose allocation was not seen.
    UntrackedArrays { file_name: String, byte_fraction: Fraction },
    /// Naming heap blocks reached its work limit.
    NamingLimit,
    /// A source file differs from the one that was compiled.
    SourceChecksumMismatch { paths: Vec<String> },
    /// A source file is newer than its module.
    SourceNewerThanBuild { paths: Vec<String> },
}

/// A module, and its part of the CPU time that has no source line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModuleTime {
    pub file_name: String,
    pub cpu_fraction: Fraction,
}

/// Why some bytes of a file were not available.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReadFailure {
    Modified,
    Unreadable,
    OutOfMemory,
}
