//! Serializes JSON with one row on each line, which suits `grep` and `diff`.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

/// Arrays and objects that are nested up to `max_depth` deep have an item on each line. The root has depth 1.
pub fn write_json(out: &mut dyn Write, value: &impl Serialize, max_depth: usize) -> io::Result<()> {
    // Without a buffer of a known type, each token would be a dynamic call.
    let mut out = BufWriter::with_capacity(1 << 16, out);
    let formatter = RowFormatter { max_depth, depth: 0, is_empty: true };
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut out, formatter))?;
    writeln!(out)?;
    out.flush()
}

struct RowFormatter {
    max_depth: usize,
    depth: usize,
    /// Whether the innermost open container has no item yet.
    is_empty: bool,
}

impl RowFormatter {
    fn breaks_lines(&self) -> bool {
        self.depth <= self.max_depth
    }

    fn open_container(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.is_empty = true;
        out.write_all(bracket)
    }

    fn close_container(&mut self, out: &mut (impl Write + ?Sized), bracket: &[u8]) -> io::Result<()> {
        if self.breaks_lines() && !self.is_empty {
            out.write_all(b"\n")?;
        }
        self.depth -= 1;
        self.is_empty = false;
        out.write_all(bracket)
    }

    fn begin_item(&mut self, out: &mut (impl Write + ?Sized), is_first: bool, line_break: &[u8]) -> io::Result<()> {
        self.is_empty = false;
        if !is_first {
            out.write_all(b",")?;
        }
        if self.breaks_lines() { out.write_all(line_break) } else { Ok(()) }
    }
}

impl Formatter for RowFormatter {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open_container(out, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close_container(out, b"]")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_item(out, is_first, b"\n  ")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open_container(out, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close_container(out, b"}")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_item(out, is_first, b"\n")
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        if self.breaks_lines() { out.write_all(b": ") } else { out.write_all(b":") }
    }
}
