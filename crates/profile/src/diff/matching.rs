//! Matches the source lines of two profiles, although the source has been edited between them.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHashSet, FxHasher};

use crate::{Location, Profile, get_file_name, run_concurrently};

/// The number of lines on each side that distinguish lines with equal text.
const CONTEXT_LINE_COUNT: u32 = 2;

/// Shorter text, such as a closing brace, is too common to match across functions.
const MIN_DISTINCTIVE_TEXT_BYTES: usize = 9;

/// The new location of each old one that has a match.
pub type LocationMap<'a> = FxHashMap<&'a Location, &'a Location>;

/// A file name and a function. It has no directory, as those differ between two checkouts.
type Scope<'a> = (Option<&'a str>, Option<&'a str>);

#[derive(Clone, Copy)]
struct SourceLine<'a> {
    location: &'a Location,
    text: Option<&'a str>,
    /// Of its text and that of the adjacent lines.
    context_hash: u64,
}

struct Matcher<'a> {
    /// The lines that are still unmatched, in order of location.
    old_lines: Vec<SourceLine<'a>>,
    new_lines: Vec<SourceLine<'a>>,
    matches: LocationMap<'a>,
}

pub fn match_locations<'a>(old: &'a Profile, new: &'a Profile) -> LocationMap<'a> {
    let (old_lines, new_lines) = run_concurrently(|| list_source_lines(old), || list_source_lines(new));
    let mut matcher = Matcher { old_lines, new_lines, matches: LocationMap::default() };
    // The context comes first, so that one added copy of a repeated line does not shift all the others.
    let get_context_key = |line: SourceLine<'a>| Some((get_scope(line.location), line.text?, line.context_hash));
    matcher.match_by_key(get_context_key, get_context_key);
    let get_text_key = |line: SourceLine<'a>| Some((get_scope(line.location), line.text?));
    matcher.match_by_key(get_text_key, get_text_key);
    let get_file_key = |line: SourceLine<'a>| {
        let (file, _) = get_scope(line.location);
        Some((file, line.text.filter(|text| text.len() >= MIN_DISTINCTIVE_TEXT_BYTES)?))
    };
    matcher.match_by_key(get_file_key, get_file_key);
    matcher.match_by_offset();
    matcher.matches
}

/// Matches declarations by name. Overloads match by line, and else in order. A function may move to another file.
pub fn match_functions<'a>(
    old: impl Iterator<Item = &'a Location>,
    new: impl Iterator<Item = &'a Location>,
) -> LocationMap<'a> {
    let list_lines = |mut locations: Vec<&'a Location>| {
        locations.sort_unstable();
        locations.into_iter().map(|location| SourceLine { location, text: None, context_hash: 0 }).collect()
    };
    let mut matcher = Matcher {
        old_lines: list_lines(old.collect()),
        new_lines: list_lines(new.collect()),
        matches: LocationMap::default(),
    };
    let get_line_key = |line: SourceLine<'a>| Some((get_scope(line.location), line.location.line));
    matcher.match_by_key(get_line_key, get_line_key);
    let get_scope_key = |line: SourceLine<'a>| Some(get_scope(line.location));
    matcher.match_by_key(get_scope_key, get_scope_key);
    let get_name = |line: SourceLine<'a>| line.location.function.as_deref();
    matcher.match_by_key(get_name, get_name);
    matcher.matches
}

impl<'a> Matcher<'a> {
    /// Matches the lines that have equal keys, in order.
    fn match_by_key<K: Eq + Hash>(
        &mut self,
        get_old_key: impl Fn(SourceLine<'a>) -> Option<K>,
        get_new_key: impl Fn(SourceLine<'a>) -> Option<K>,
    ) {
        let mut candidates = FxHashMap::<K, Vec<usize>>::default();
        for (index, &line) in self.new_lines.iter().enumerate().rev() {
            if let Some(key) = get_new_key(line) {
                candidates.entry(key).or_default().push(index);
            }
        }
        let mut is_matched = vec![false; self.new_lines.len()];
        self.old_lines.retain(|&line| {
            let Some(index) = get_old_key(line).and_then(|key| candidates.get_mut(&key)?.pop()) else { return true };
            is_matched[index] = true;
            self.matches.insert(line.location, self.new_lines[index].location);
            false
        });
        let mut is_matched = is_matched.into_iter();
        self.new_lines.retain(|_| is_matched.next() == Some(false));
    }

    /// A line that was edited, or has no text, is assumed to have the offset of the nearest matched line.
    fn match_by_offset(&mut self) {
        let mut offsets = BTreeMap::new();
        for (old, new) in &self.matches {
            if let Some((old_number, new_number)) = old.line.zip(new.line) {
                offsets.insert((get_scope(old), old_number), i64::from(new_number) - i64::from(old_number));
            }
        }
        let old_ranges = compute_line_ranges(&self.old_lines);
        let new_ranges = compute_line_ranges(&self.new_lines);
        // A function whose length is unchanged has one offset.
        let find_function_offset = |scope| {
            let &(old_first, old_last) = old_ranges.get(&scope)?;
            let &(new_first, new_last) = new_ranges.get(&scope)?;
            let has_equal_length = old_last.abs_diff(old_first) == new_last.abs_diff(new_first);
            has_equal_length.then(|| i64::from(new_first) - i64::from(old_first))
        };
        let predict_new_number = |scope, number: u32| {
            let previous = offsets.range((scope, 0)..(scope, number)).next_back();
            let next = offsets.range((scope, number)..=(scope, u32::MAX)).next();
            let nearest = previous.into_iter().chain(next).min_by_key(|((_, other), _)| other.abs_diff(number));
            let offset = nearest.map(|(_, &offset)| offset).or_else(|| find_function_offset(scope));
            i64::from(number) + offset.unwrap_or(0)
        };
        self.match_by_key(
            |line| {
                let scope = get_scope(line.location);
                Some((scope, line.location.line.map(|number| predict_new_number(scope, number))))
            },
            |line| Some((get_scope(line.location), line.location.line.map(i64::from))),
        );
    }
}

fn get_scope(location: &Location) -> Scope<'_> {
    (location.file.as_deref().or(location.get_module_path()).map(get_file_name), location.function.as_deref())
}

/// The first and last line number in each scope.
fn compute_line_ranges<'a>(lines: &[SourceLine<'a>]) -> FxHashMap<Scope<'a>, (u32, u32)> {
    let mut ranges = FxHashMap::default();
    for (scope, number) in lines.iter().filter_map(|line| Some((get_scope(line.location), line.location.line?))) {
        ranges.entry(scope).and_modify(|(_, last)| *last = number).or_insert((number, number));
    }
    ranges
}

fn list_source_lines(profile: &Profile) -> Vec<SourceLine<'_>> {
    let locations: FxHashSet<&Location> = profile.iter_locations().map(|location| &**location).collect();
    let mut locations = Vec::from_iter(locations);
    locations.sort_unstable();
    locations.into_iter().map(|location| build_source_line(profile, location)).collect()
}

fn build_source_line<'a>(profile: &'a Profile, location: &'a Location) -> SourceLine<'a> {
    let mut own_text = None;
    let mut hasher = FxHasher::default();
    if let Some((file, number)) = location.file.as_ref().zip(location.line) {
        let first = (file.clone(), number.saturating_sub(CONTEXT_LINE_COUNT));
        let last = (file.clone(), number.saturating_add(CONTEXT_LINE_COUNT));
        for ((_, other_number), text) in profile.sources.range(first..=last) {
            if *other_number == number {
                own_text = Some(text.trim());
            }
            (other_number.wrapping_sub(number), text.trim()).hash(&mut hasher);
        }
    }
    SourceLine { location, text: own_text, context_hash: hasher.finish() }
}
