//! Strips the prefixes and escape sequences that launchers and terminals add to a line.

use crate::text::{split_leading_decimal, split_once};

/// The numbers of up to three nested launchers, the innermost last.
pub type Ranks = [Option<u32>; 3];

/// Strips `14: `, `[1,3]<stderr>:`, `[3] ` and `host 3: `, however they are nested.
#[inline]
pub fn split_ranks(mut text: &[u8]) -> (Ranks, &[u8]) {
    let mut ranks = Ranks::default();
    while let Some((rank, rest)) = split_rank(text.trim_ascii_start()) {
        ranks = [ranks[1], ranks[2], Some(rank)];
        text = rest;
    }
    (ranks, text)
}

fn split_rank(text: &[u8]) -> Option<(u32, &[u8])> {
    let split_number =
        |text| split_leading_decimal(text).and_then(|(rank, rest)| Some((rank, rest.strip_prefix(b": ")?)));
    match text {
        [] => None,
        [b'0'..=b'9', ..] => split_number(text),
        [b'[', rest @ ..] => {
            let (inside, rest) = split_once(rest, "]")?;
            let (rank, _) = split_leading_decimal(inside.rsplit(|&byte| byte == b',').next()?)
                .filter(|(_, rest)| rest.is_empty())?;
            let stream =
                [&b"<stderr>:"[..], b"<stdout>:", b" ", b": "].into_iter().find_map(|end| rest.strip_prefix(end));
            Some((rank, stream?))
        }
        _ => split_number(split_once(text, " ")?.1),
    }
}

/// Strips the `> ` with which mail and forums quote a line.
#[inline]
pub fn strip_quote_marks(mut line: &[u8]) -> &[u8] {
    while let Some(rest) = line.strip_prefix(b"> ") {
        line = rest;
    }
    line
}

/// Copies a line without its colour codes and other control sequences.
pub fn strip_escapes(line: &[u8], plain: &mut Vec<u8>) {
    let mut parts = line.split(|&byte| byte == 0x1b);
    plain.clear();
    plain.extend(parts.next().unwrap_or_default());
    for part in parts {
        let (parameters, finals) = part.strip_prefix(b"[").map_or((part, 0x30..=0x7e), |rest| (rest, 0x40..=0x7e));
        plain.extend(
            parameters.iter().position(|byte| finals.contains(byte)).map_or(&[][..], |end| &parameters[end + 1..]),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launcher_prefixes_are_ranks_and_timestamps_are_not() {
        let parse_rank = |text: &str| split_ranks(text.as_bytes()).0[2];
        let launchers =
            ["  14: ", "1: 14: ", "[1,14]<stderr>:", "[prterun-node-7@1,14]<stderr>: ", "[14] ", "nid0012 14: "];
        assert_eq!(launchers.map(parse_rank), [Some(14); 6]);
        assert_eq!(["12:30:01 ", "14:", "[12.5] ", "omptarget device 0", ""].map(parse_rank), [None; 5]);
    }
}
