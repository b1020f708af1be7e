//! The command line and output files of gs_patterns, on the same readers and detector as `import`.

mod config;
mod output;
mod sink;
mod spool;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

pub use self::config::Config;
use self::sink::Sink;
use crate::{Error, ImportResult, Options, import_with_observer};

/// Reads the trace, writes the pattern files, and describes them on `out`.
pub fn extract_patterns(options: &Options, config: &Config, out: &mut dyn Write) -> Result<ImportResult, Error> {
    let prefix = config.prefix.clone().unwrap_or_else(|| get_default_prefix(&options.paths[0]));
    let mut sink = Sink::new(config, &prefix, out)?;
    let result = import_with_observer(options, &mut sink)?;
    let (patterns, spool) = sink.finish()?;
    output::write_patterns(&result, &patterns, &spool, &prefix, out)?;
    Ok(result)
}

fn get_default_prefix(trace: &Path) -> PathBuf {
    match trace.extension() {
        _ if trace == Path::new("-") => "trace".into(),
        Some(extension) if extension == "gz" => trace.with_extension(""),
        _ => trace.components().collect(),
    }
}

fn append_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([prefix.as_os_str(), suffix.as_ref()]).into()
}

fn map_write_error(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::Unwritable { path: path.to_owned(), cause }
}
