//! A report's output stream, and its terminal capabilities.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use stridescope_report::Terminal;

/// Longer lines of prose are hard to read.
const MAX_TEXT_WIDTH: usize = 100;
const MIN_WIDTH: usize = 50;

/// Writes to the file, or to standard output.
pub fn write_output(path: Option<&Path>, write: impl FnOnce(&mut dyn Write, Terminal) -> io::Result<()>) -> Result<()> {
    fn write_to(
        stream: impl Write + AsRawFd + IsTerminal,
        write: impl FnOnce(&mut dyn Write, Terminal) -> io::Result<()>,
    ) -> io::Result<()> {
        let terminal = detect_terminal(&stream);
        let mut out = BufWriter::with_capacity(1 << 16, stream);
        write(&mut out, terminal).and_then(|()| out.flush())
    }
    let written = match path {
        Some(path) => {
            ensure!(
                !stridescope_store::is_profile(path),
                "will not replace the profile {} with a report",
                path.display()
            );
            File::create(path).and_then(|file| write_to(file, write))
        }
        None => write_to(io::stdout().lock(), write),
    };
    match written {
        // The reader has exited, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        _ => written.with_context(|| format!("cannot write {}", path.unwrap_or("standard output".as_ref()).display())),
    }
}

pub fn detect_terminal(stream: &(impl AsRawFd + IsTerminal)) -> Terminal {
    let is_set =
        |name, predicate: fn(&std::ffi::OsStr) -> bool| std::env::var_os(name).is_some_and(|value| predicate(&value));
    let has_color = stream.is_terminal()
        && !is_set("NO_COLOR", |value| !value.is_empty())
        && !is_set("TERM", |value| value == "dumb");
    let max_table_width = query_column_count(stream).map_or(usize::MAX, |columns| columns.max(MIN_WIDTH));
    Terminal { width: max_table_width.min(MAX_TEXT_WIDTH), max_table_width, has_color }
}

fn query_column_count(stream: &impl AsRawFd) -> Option<usize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the kernel writes one `winsize`, or nothing if the stream is not a terminal.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
    Some(size.ws_col.into()).filter(|&columns| columns > 0)
}
