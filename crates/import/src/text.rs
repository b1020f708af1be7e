//! Numbers and words in lines of bytes.

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::Path;

/// Converts UTF-16 with a byte order mark to UTF-8. Any other content, text or not, passes unchanged.
pub fn decode_utf16(stream: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).build(stream)
}

/// Up to `max_bytes` of a text file, decoded and with its spaces normalized.
pub fn read_text_file(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decode_utf16(std::fs::File::open(path)?).take(max_bytes).read_to_end(&mut bytes)?;
    Ok(normalize_spaces(&bytes).into_owned())
}

/// Replaces the spaces that browsers, mail and editors put into pasted text, and drops zero-width ones.
#[inline]
pub fn normalize_spaces(text: &[u8]) -> Cow<'_, [u8]> {
    if text.is_ascii() { Cow::Borrowed(text) } else { Cow::Owned(replace_unicode_spaces(text)) }
}

#[cold]
fn replace_unicode_spaces(text: &[u8]) -> Vec<u8> {
    const LATIN_1_NO_BREAK_SPACE: u8 = 0xa0;
    let mut plain = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for char in chunk.valid().chars() {
            match char {
                '\u{200b}' | '\u{2060}' | '\u{feff}' => {}
                '\u{80}'.. if char.is_whitespace() => plain.push(b' '),
                _ => plain.extend(char.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        plain.extend(chunk.invalid().iter().map(|&byte| if byte == LATIN_1_NO_BREAK_SPACE { b' ' } else { byte }));
    }
    plain
}

#[inline]
pub fn parse_hex(text: &[u8]) -> Option<u64> {
    /// The value of each digit, and 16 for any other byte.
    static DIGITS: [u8; 256] = {
        let mut digits = [16; 256];
        let mut byte = 0;
        while byte < 128 {
            if let Some(digit) = (byte as u8 as char).to_digit(16) {
                digits[byte] = digit as u8;
            }
            byte += 1;
        }
        digits
    };
    let ([b'0', b'x' | b'X', digits @ ..] | digits) = text;
    let (value, flags) = digits.iter().fold((0, 0), |(value, flags), &byte| {
        let digit = DIGITS[usize::from(byte)];
        (value << 4 | u64::from(digit), flags | digit)
    });
    (flags < 16 && (1..=16).contains(&digits.len())).then_some(value)
}

#[inline]
pub fn parse_decimal<T: TryFrom<i64>>(text: &[u8]) -> Option<T> {
    let (sign, digits) = text.strip_prefix(b"-").map_or((1, text), |digits| (-1, digits));
    let append_digit =
        |value: i64, byte: &u8| value.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?.into());
    (digits.iter().try_fold(0, append_digit).filter(|_| !digits.is_empty())? * sign).try_into().ok()
}

/// Yields an empty line inside each CRLF.
pub fn split_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| b"\r\n".contains(byte))
}

pub fn split_words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The text before and after the first `separator`.
#[inline]
pub fn split_once<'a>(text: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let index = match separator.as_bytes() {
        &[byte] => text.iter().position(|&other| other == byte),
        // Lines are short, and building a searcher would take longer than this.
        bytes => memchr::memchr_iter(*bytes.last()?, text)
            .find(|&end| text[..=end].ends_with(bytes))
            .map(|end| end + 1 - bytes.len()),
    }?;
    Some((&text[..index], &text[index + separator.len()..]))
}

pub fn decode_lossy(text: &[u8]) -> String {
    String::from_utf8_lossy(text).into_owned()
}

/// The start of a line, for an error message.
pub fn quote_excerpt(text: &[u8]) -> String {
    format!("{:?}", decode_lossy(&text[..text.len().min(60)]))
}

/// The text between the first `opening` and the next `closing`, or the end.
pub fn find_between<'a>(text: &'a [u8], opening: &str, closing: u8) -> Option<&'a [u8]> {
    let (_, rest) = split_once(text, opening)?;
    Some(memchr::memchr(closing, rest).map_or(rest, |end| &rest[..end]))
}

/// The text before and after the last `separator`.
#[inline]
pub fn split_last(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = text.iter().rposition(|&byte| byte == separator)?;
    Some((&text[..index], &text[index + 1..]))
}

/// The number that the text starts with, after any spaces, and the rest.
#[inline]
pub fn split_leading_decimal<T: TryFrom<i64>>(text: &[u8]) -> Option<(T, &[u8])> {
    let text = text.trim_ascii_start();
    let (digits, rest) = text.split_at(text.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len()));
    Some((parse_decimal(digits)?, rest))
}

/// The pairs of `key=value, key=value`. A value runs to the next key, so it may hold spaces and commas.
#[inline]
pub fn split_fields(text: &[u8], sign: u8) -> impl Iterator<Item = (&[u8], &[u8])> {
    let is_separator = |byte: u8| matches!(byte, b' ' | b',' | b'\t');
    let mut keys = memchr::memchr_iter(sign, text).filter_map(move |end| {
        let before = text[..end].iter().rposition(|byte| !matches!(byte, b'a'..=b'z' | b'A'..=b'Z' | b'_' | b'-'));
        let start = before.map_or(0, |before| before + 1);
        (start < end && before.is_none_or(|before| is_separator(text[before]))).then_some((start, end))
    });
    let mut next = keys.next();
    std::iter::from_fn(move || {
        let (start, end) = std::mem::replace(&mut next, keys.next())?;
        let mut value = &text[end + 1..next.map_or(text.len(), |(start, _)| start)];
        while let [rest @ .., last] = value
            && is_separator(*last)
        {
            value = rest;
        }
        Some((&text[start..end], value))
    })
}
