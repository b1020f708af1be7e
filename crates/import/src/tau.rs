//! TAU's profile of one thread and metric.
//!
//! ```text
//! 2 templated_functions_MULTI_TIME
//! # Name Calls Subrs Excl Incl ProfileCalls # <metadata>...</metadata>
//! "solve [{a.c} {12,1}-{30,1}]" 2 0 900 900 0 GROUP="TAU_USER"
//! ```

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{Counter, EventSample, ExecutionContext, Location, Module, Name, Profile, Region, Time};

use crate::input::{Input, InputError, LongLines};
use crate::text::{decode_lossy, quote_excerpt};

const ROOT: &str = ".TAU application";
const HEADER: &str = "templated_functions";
/// In order of preference.
const WALL_CLOCKS: [&str; 5] = ["TIME", "LINUX_TIMERS", "GET_TIME_OF_DAY", "P_WALL_CLOCK_TIME", "PAPI_TIME"];
const CPU_CLOCKS: [&str; 3] = ["CPU_TIME", "P_VIRTUAL_TIME", "PAPI_VIRTUAL_TIME"];

/// The number of rows, and the metric.
fn parse_header(line: &str) -> Option<(u64, &str)> {
    let (rows, rest) = line.trim_start_matches('\u{feff}').split_once(char::is_whitespace)?;
    let rest = rest
        .trim()
        .get(..HEADER.len())
        .filter(|word| word.eq_ignore_ascii_case(HEADER))
        .map(|_| &rest.trim()[HEADER.len()..])?;
    Some((
        rows.parse().ok()?,
        rest.get("_MULTI_".len()..).filter(|_| rest.to_uppercase().starts_with("_MULTI_")).unwrap_or("TIME"),
    ))
}

pub fn is_signature_line(line: &[u8]) -> bool {
    line.first().is_some_and(u8::is_ascii_digit) && str::from_utf8(line).is_ok_and(|line| parse_header(line).is_some())
}

/// A row's name, calls, exclusive and inclusive values.
fn parse_row(line: &str) -> Option<(&str, u64, [f64; 2])> {
    let line = line.strip_prefix('"')?;
    let (name, numbers) =
        line.to_ascii_uppercase().rfind("GROUP=\"").map_or(line, |index| &line[..index]).rsplit_once('"')?;
    let mut numbers =
        numbers.split_whitespace().map(|number| number.parse::<f64>().ok().filter(|number| number.is_finite()));
    let [calls, _, exclusive, inclusive, _] = std::array::from_fn(|_| numbers.next().flatten());
    Some((name.trim(), calls.filter(|&calls| calls >= 0.0)? as u64, [exclusive?, inclusive?]))
}

/// Splits OPARI's `name [OpenMP location: file:PATH <first, last>]`. The name gives only the kind of construct, so the
/// region is named by its line too.
fn split_openmp_location(text: &str) -> Option<(String, Location)> {
    let (name, position) = text.split_once("[OpenMP location: file:")?;
    let (file, lines) = position.rsplit_once('<')?;
    let line = lines.split([',', '>']).next()?.trim().parse().ok()?;
    let name = name.trim();
    let location =
        Location { file: Some(file.trim().into()), line: Some(line), function: Some(name.into()), module: None };
    Some((format!("{name} {}", location.format_short_name()), location))
}

/// Splits `name [{file} {line,column}...]`. A `C` before the bracket is the language.
fn split_name_and_location(text: &str) -> (String, Location) {
    if let Some(region) = split_openmp_location(text) {
        return region;
    }
    let Some((name, (file, position))) =
        text.split_once(" [{").and_then(|(name, rest)| Some((name, rest.split_once("} {")?)))
    else {
        return (text.to_owned(), Location::default());
    };
    let name = name.strip_suffix(" C").unwrap_or(name).trim();
    let line = position.split([',', '}']).next().and_then(|line| line.parse().ok()).filter(|&line| line > 0);
    let file = Some(Name::from(file)).filter(|file| **file != *"UNKNOWN");
    let function = (!name.starts_with("UNRESOLVED")).then(|| name.into());
    (
        name.to_owned(),
        if line.is_some() {
            Location { file, line, function, module: None }
        } else {
            Location { function, module: file.map(Module::from), ..Location::default() }
        },
    )
}

/// `profile.NODE.CONTEXT.THREAD`, perhaps with a compressor's extension.
fn parse_context(path: &Path) -> ExecutionContext {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let numbers: Vec<_> = name.split('.').filter_map(|part| part.parse().ok()).collect();
    numbers.last_chunk().map_or(ExecutionContext::default(), |&[node, _, thread]| ExecutionContext {
        process: Some(node),
        thread: Some(thread),
        region: None,
    })
}

/// With several metrics, TAU writes a directory `MULTI__METRIC` for each. Two wall clocks measure the same time.
/// Returns each file's clock if another file has a preferred one for the same thread.
pub fn find_secondary_clocks<'a>(paths: impl Iterator<Item = &'a Path>) -> Vec<Option<&'static str>> {
    let identify_clock = |path: &Path| {
        parse_context(path).thread?;
        let path = path.canonicalize().ok()?;
        let directory = path.parent()?;
        let metric = directory.file_name()?.to_str()?.strip_prefix("MULTI__")?;
        let clock_index = WALL_CLOCKS.iter().position(|clock| clock.eq_ignore_ascii_case(metric))?;
        Some(((directory.parent()?.to_owned(), parse_context(&path)), clock_index))
    };
    let clocks: Vec<_> = paths.map(identify_clock).collect();
    let mut preferred = FxHashMap::default();
    for (thread, clock_index) in clocks.iter().flatten() {
        preferred.entry(thread).and_modify(|index| *index = *clock_index.min(index)).or_insert(*clock_index);
    }
    let clocks = clocks.iter().map(|clock| clock.as_ref().filter(|(thread, index)| preferred[thread] != *index));
    clocks.map(|clock| clock.map(|&(_, index)| WALL_CLOCKS[index])).collect()
}

/// Makes a secondary clock an event of its own. Its samples are those of the preferred clock.
pub fn rename_clock(profile: &mut Profile, clock: &str) {
    profile.time.clear();
    for row in &mut profile.counters {
        row.event = clock.into();
        row.standard_event = clock.into();
    }
}

pub fn read_profile(input: &mut Input, path: &Path, profile: &mut Profile) -> Result<(), InputError> {
    let context = parse_context(path);
    let mut metric = None::<String>;
    let mut missing_rows = 0;
    let mut flat_samples = Vec::new();
    let mut path_samples = Vec::new();
    let result = input.for_each_line(LongLines::Reject, |line| {
        let text = decode_lossy(line.text);
        let text = text.trim();
        let Some(metric) = &metric else {
            if let Some((row_count, name)) = parse_header(text) {
                missing_rows = row_count;
                metric = Some(name.to_owned());
            }
            return Ok(());
        };
        if text.is_empty() || text.starts_with('#') {
            return Ok(());
        }
        if missing_rows == 0 {
            if parse_header(text).is_some() {
                return Err(
                    "a second TAU profile starts here; import each as a file of its own, whose name has its thread"
                        .to_owned(),
                );
            }
            if text.strip_suffix("userevents").is_some_and(|count| count.trim() != "0") {
                profile.add_diagnostic(ImportDiagnostic::TauUserEvents);
            }
            return Ok(());
        }
        let (name, calls, [exclusive, inclusive]) =
            parse_row(text).ok_or_else(|| format!("{} is not a row of a TAU profile", quote_excerpt(line.text)))?;
        missing_rows -= 1;
        let mut call_path = name.rsplit("=>").map(str::trim);
        let leaf = call_path.next().unwrap_or(name);
        if let Some(sample) = leaf.strip_prefix("[SAMPLE]").filter(|_| exclusive > 0.0) {
            let enclosing = call_path
                .find_map(|parent| parent.strip_prefix("[CONTEXT]"))
                .map(|enclosing| split_name_and_location(enclosing.trim()).0);
            let region = enclosing.filter(|enclosing| enclosing != ROOT).map(Region::new_user);
            let samples = if leaf.len() == name.len() { &mut flat_samples } else { &mut path_samples };
            samples.push((
                Arc::new(split_name_and_location(sample.trim()).1),
                ExecutionContext { region, ..context.clone() },
                calls,
                exclusive,
            ));
        } else if leaf.len() == name.len()
            && !["[SAMPLE]", "[CONTEXT]", "[SUMMARY]", "[UNWIND]"].iter().any(|kind| leaf.starts_with(kind))
        {
            let (region, location) = split_name_and_location(leaf);
            let (standard_event, divisor) = get_standard_event(metric);
            profile.counters.push(Counter {
                location: Arc::new(location),
                context: ExecutionContext {
                    region: Some(if region == ROOT { Region::new_thread() } else { Region::new_user(region) }),
                    ..context.clone()
                },
                event: if standard_event == Counter::TIME { Counter::TIME } else { metric }.into(),
                standard_event: standard_event.into(),
                is_seconds: divisor != 1.0,
                calls,
                inclusive: Some(inclusive / divisor),
                exclusive: Some(exclusive / divisor),
                running: Some(1.0),
                ..Counter::default()
            });
        }
        Ok(())
    });
    // A call path's samples are also in a flat row, but only the path has their region.
    let metric = metric.unwrap_or_default();
    for (location, context, samples, value) in if path_samples.is_empty() { flat_samples } else { path_samples } {
        match get_standard_event(&metric) {
            (Counter::TIME, divisor) => {
                profile.time.push(Time { location, context, cpu_seconds: value / divisor, samples, ..Time::default() })
            }
            _ => profile.samples.push(EventSample {
                location,
                context,
                event: metric.as_str().into(),
                count: value as u64,
                ..EventSample::default()
            }),
        }
    }
    profile.derive_call_times();
    result.and_then(|()| {
        if missing_rows == 0 {
            Ok(())
        } else {
            Err(input.create_error(format!("it ends with {missing_rows} of its rows missing")))
        }
    })
}

/// A metric's standard name, and the divisor that converts its values to the profile's unit.
fn get_standard_event(metric: &str) -> (&str, f64) {
    let is_one_of = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(metric));
    match () {
        () if is_one_of(&WALL_CLOCKS) => (Counter::TIME, 1e6),
        () if is_one_of(&CPU_CLOCKS) => ("cpu-time", 1e6),
        () => (metric, 1.0),
    }
}
