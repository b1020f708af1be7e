//! Recognizes operators, getters and other short functions, whose caller decides how memory is accessed.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::{Location, Loop, Name, Profile, Stack};

/// The most lines that the samples and accesses of an accessor span.
const MAX_ACCESSOR_LINES: u32 = 3;

type FunctionKey<'a> = (&'a Name, &'a Name);

/// By file and function.
pub struct Accessors<'a>(FxHashSet<FunctionKey<'a>>);

fn get_function_key(location: &Location) -> Option<FunctionKey<'_>> {
    location.file.as_ref().zip(location.function.as_ref())
}

impl<'a> Accessors<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut spans = FxHashMap::<_, (u32, u32)>::default();
        let locations =
            profile.streams.iter().map(|stream| &stream.location).chain(profile.time.iter().map(|row| &row.location));
        let mut seen = FxHashSet::default();
        for location in locations.filter(|&location| seen.insert(Arc::as_ptr(location))) {
            if let Some((key, line)) = get_function_key(location).zip(location.line) {
                let (first, last) = spans.entry(key).or_insert((line, line));
                (*first, *last) = (line.min(*first), line.max(*last));
            }
        }
        spans.retain(|_, (first, last)| *last - *first < MAX_ACCESSOR_LINES);
        for key in profile.loops.iter().filter_map(|row| get_function_key(&row.source_loop.location)) {
            spans.remove(&key);
        }
        Self(spans.into_keys().collect())
    }

    /// The innermost line that is not in an accessor, and its callers. Only a loop's calls of accessors are skipped.
    pub fn skip_frames(
        &self,
        mut location: &'a Arc<Location>,
        mut callers: Option<&'a Stack>,
        source_loop: Option<&Loop>,
    ) -> (&'a Arc<Location>, Option<&'a Stack>) {
        let is_accessor = |location| get_function_key(location).is_some_and(|key| self.0.contains(&key));
        while let Some(call) =
            callers.filter(|call| source_loop.is_some() && call.location.line.is_some() && is_accessor(location))
        {
            location = &call.location;
            callers = call.get_parent();
        }
        (location, callers)
    }
}
