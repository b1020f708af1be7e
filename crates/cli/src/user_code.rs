//! `--source-root` and `--exclude`, which define the user's own code.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use stridescope_symbols::UserCode;

#[derive(Args)]
pub struct CodeArguments {
    /// Treat only the files under this directory as your own code; can be repeated
    #[arg(long, value_name = "DIRECTORY")]
    pub source_root: Vec<PathBuf>,
    /// Attribute files and libraries whose path contains this text to their callers; can be repeated
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub exclude: Vec<String>,
}

impl CodeArguments {
    pub fn resolve_user_code(self) -> anyhow::Result<UserCode> {
        let resolve_root = |root: &PathBuf| {
            let resolved =
                root.canonicalize().with_context(|| format!("cannot use --source-root {}", root.display()))?;
            ensure!(resolved.is_dir(), "cannot use --source-root {}: it is not a directory", root.display());
            Ok(resolved)
        };
        Ok(UserCode {
            source_roots: self.source_root.iter().map(resolve_root).collect::<anyhow::Result<_>>()?,
            excluded: self.exclude,
        })
    }
}
