//! The source locations that a log names, interned without allocating for each line.

use rustc_hash::FxHashMap;
use stridescope_analysis::offload::{Labels, Site};
use stridescope_profile::{Location, Name};

use crate::text::{decode_lossy, parse_decimal, split_last};

#[derive(Default)]
pub struct Sites {
    pub labels: Labels,
    by_text: FxHashMap<Box<[u8]>, Site>,
    by_line: FxHashMap<(Site, u32), Site>,
}

impl Sites {
    /// The site that `text` denotes. `parse` runs the first time.
    #[inline]
    pub fn intern_text(&mut self, text: &[u8], parse: impl FnOnce() -> Option<Location>) -> Option<Site> {
        if let Some(&site) = self.by_text.get(text) {
            return Some(site);
        }
        let site = self.labels.intern_location(parse()?);
        self.by_text.insert(text.into(), site);
        Some(site)
    }

    /// The site of `file:line`.
    pub fn intern_file_and_line(&mut self, text: &[u8]) -> Option<Site> {
        self.intern_text(text, || {
            let (file, line) = split_last(text, b':')?;
            Some(create_location(file, b"", parse_decimal(line)?))
        })
    }

    /// Another line of the same file and function.
    pub fn intern_line(&mut self, site: Site, line: u32) -> Site {
        *self.by_line.entry((site, line)).or_insert_with(|| {
            let location = Location { line: Some(line), ..Location::clone(self.labels.get_location(site)) };
            self.labels.intern_location(location)
        })
    }
}

/// Runtimes write `unknown`, and lines of 0 or less, for unknown values.
pub fn create_location(file: &[u8], function: &[u8], line: i64) -> Location {
    let parse_name = |text: &[u8]| (!matches!(text, b"" | b"unknown")).then(|| Name::from(decode_lossy(text)));
    let function = parse_name(function).map(|name| stridescope_symbols::demangle(&name).into());
    Location { file: parse_name(file), line: u32::try_from(line).ok().filter(|&line| line > 0), function, module: None }
}

/// The function and line in `__omp_offloading_fe00_5102f3_main_l17`, which may have a suffix.
pub fn parse_kernel_location(name: &[u8]) -> Option<Location> {
    let rest = name.strip_prefix(b"__omp_offloading_")?.splitn(3, |&byte| byte == b'_').nth(2)?;
    let index = rest.windows(3).rposition(|part| matches!(part, [b'_', b'l', b'0'..=b'9']))?;
    Some(create_location(b"", &rest[..index], crate::text::split_leading_decimal(&rest[index + 2..])?.0))
}
