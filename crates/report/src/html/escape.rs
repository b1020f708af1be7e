//! Escapes the profile's text for the page.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
use serde_json::ser::{CharEscape, CompactFormatter, Formatter};

use crate::terminal::{TAB_REPLACEMENT, is_unsafe_char};

/// For the content of an element. It is not enough for an attribute.
pub fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

/// Writes JSON that cannot end a `script` element, and whose strings show control characters as escape sequences.
pub fn write_script_json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, out);
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut out, ScriptFormatter))?;
    out.flush()
}

struct ScriptFormatter;

impl Formatter for ScriptFormatter {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        let mut start = 0;
        for (index, char) in fragment.char_indices().filter(|&(_, char)| char == '<' || is_unsafe_char(char)) {
            out.write_all(&fragment.as_bytes()[start..index])?;
            start = index + char.len_utf8();
            // Outside its strings JSON has no `<`.
            if char == '<' { out.write_all(br"\u003c") } else { write_escape_sequence(out, char) }?;
        }
        out.write_all(&fragment.as_bytes()[start..])
    }

    fn write_char_escape<W: Write + ?Sized>(&mut self, out: &mut W, escape: CharEscape) -> io::Result<()> {
        let char = match escape {
            CharEscape::Tab => return out.write_all(TAB_REPLACEMENT.as_bytes()),
            CharEscape::Backspace => '\x08',
            CharEscape::FormFeed => '\x0c',
            CharEscape::LineFeed => '\n',
            CharEscape::CarriageReturn => '\r',
            CharEscape::AsciiControl(byte) => byte.into(),
            CharEscape::Quote | CharEscape::ReverseSolidus | CharEscape::Solidus => {
                return CompactFormatter.write_char_escape(out, escape);
            }
        };
        write_escape_sequence(out, char)
    }
}

/// The sequence starts with a backslash, which JSON doubles.
fn write_escape_sequence(out: &mut (impl Write + ?Sized), char: char) -> io::Result<()> {
    write!(out, "\\{}", char.escape_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn script_json_has_no_markup_or_control_characters() {
        let mut json = Vec::new();
        write_script_json(&mut json, &"</script>\"\\\t\n\x1b\x7f\u{202e}é").unwrap();
        assert!(!json.contains(&b'<'));
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), r#"</script>"\    \n\u{1b}\u{7f}\u{202e}é"#);
    }
}
