//! TAU's profile files: one for each thread and metric, with the same rows in each metric's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::PathBuf;

use stridescope_profile::{Counter, ExecutionContext, Location, Profile, Region, RegionKind};

const ROOT: &str = ".TAU application";
const TIME: &str = "TIME";

#[derive(Default)]
struct Row<'a> {
    calls: u64,
    child_calls: u64,
    /// Exclusive and inclusive, by metric. Times are in microseconds.
    values: BTreeMap<&'a str, [f64; 2]>,
}

/// One element of a call path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    name: String,
    kind: TimerKind,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TimerKind {
    Region,
    /// The parent of a region's samples.
    Context,
    Sample,
}

/// By call path, without the root.
type Thread<'a> = BTreeMap<Vec<Timer>, Row<'a>>;

/// Each file's path in the directory, and its text. TAU's format has no way to say that a value is unknown, so an event
/// that is unknown anywhere is omitted, and returned.
pub fn format_files(profile: &Profile) -> (Vec<(PathBuf, String)>, BTreeSet<&str>) {
    let unknown_events: BTreeSet<_> =
        profile.counters.iter().filter(|row| row.inclusive.is_none()).map(|row| &*row.event).collect();
    let threads = collect_threads(profile, &unknown_events);
    let metrics: BTreeSet<_> =
        threads.values().flat_map(BTreeMap::values).flat_map(|row| row.values.keys().copied()).collect();
    let processes: Vec<_> = threads.keys().map(|(process, _)| process).collect::<BTreeSet<_>>().into_iter().collect();
    let is_job = profile.iter_ranks().next().is_some();
    let get_node = |process: &Option<u32>| match process {
        Some(rank) if is_job => *rank as usize,
        _ => processes.partition_point(|&other| other < process),
    };
    let mut files = Vec::new();
    for metric in &metrics {
        let directory_suffix = metric.replace(|char: char| char.is_control() || " /\\?%*:|\"<>=".contains(char), "_");
        let directory =
            PathBuf::from(if metrics.len() == 1 { String::new() } else { format!("MULTI__{directory_suffix}") });
        for ((process, thread), rows) in &threads {
            files
                .push((directory.join(format!("profile.{}.0.{thread}", get_node(process))), format_file(rows, metric)));
        }
    }
    (files, unknown_events)
}

fn collect_threads<'a>(
    profile: &'a Profile,
    unknown_events: &BTreeSet<&str>,
) -> BTreeMap<(Option<u32>, u32), Thread<'a>> {
    let mut threads = BTreeMap::<_, Thread>::new();
    let last_thread = profile
        .counters
        .iter()
        .map(|row| &row.context)
        .chain(profile.time.iter().map(|row| &row.context))
        .filter_map(|context| context.thread)
        .max();
    let get_thread_key = |context: &ExecutionContext| {
        (context.process, context.thread.unwrap_or(last_thread.map_or(0, |last| last.saturating_add(1))))
    };
    for counter in profile.counters.iter().filter(|row| !unknown_events.contains(&*row.event)) {
        let leaf_name = counter.context.get_region_name().filter(|_| counter.get_region_kind() != RegionKind::Thread);
        let path =
            counter.parents.iter().flat_map(Region::list_names).chain(leaf_name).map(Timer::from_region).collect();
        let row = threads.entry(get_thread_key(&counter.context)).or_default().entry(path).or_default();
        let metric = match &*counter.event {
            Counter::TIME => TIME,
            "cpu-time" => "CPU_TIME",
            event => event,
        };
        if row.values.keys().all(|&known| known == metric) {
            row.calls = row.calls.saturating_add(counter.calls);
        }
        let scale = if counter.is_seconds { 1e6 } else { 1.0 };
        let [exclusive, inclusive] = row.values.entry(metric).or_default();
        *exclusive += scale * counter.exclusive.unwrap_or(0.0);
        *inclusive += scale * counter.inclusive.unwrap_or(0.0);
    }
    let counted: BTreeSet<_> = threads
        .iter()
        .flat_map(|(&thread, rows)| {
            rows.get(&[][..]).into_iter().flat_map(move |root| root.values.keys().map(move |&metric| (thread, metric)))
        })
        .collect();
    // The time that no sample saw has no thread. A large job's sums have no process either.
    let is_summed = profile.time.iter().all(|row| row.context.process.is_none()) && profile.count_ranks() > 1;
    let sampled = profile.time.iter().filter(|row| row.samples > 0 || row.context.thread.is_some());
    let times = sampled.map(|row| (&row.context, &row.location, TIME, row.samples, 1e6 * row.cpu_seconds));
    let events = profile.samples.iter().map(|row| (&row.context, &row.location, &*row.event, 0, row.count as f64));
    let mut paths = BTreeMap::new();
    for (context, location, metric, calls, value) in
        times.chain(events).filter(|(context, ..)| is_summed || context.process.is_some())
    {
        let rows = threads.entry(get_thread_key(context)).or_default();
        let region = context.get_region_name().map(Timer::from_region);
        let context_timer = Timer::from_context(region.as_ref());
        let parents = paths.entry((get_thread_key(context), region)).or_insert_with_key(|(_, region)| {
            rows.keys().find(|path| path.last() == region.as_ref()).cloned().unwrap_or_default()
        });
        let mut add_to_path = |path: Vec<Timer>, calls: u64, exclusive: f64| {
            let row = rows.entry(path).or_default();
            let values = row.values.entry(metric).or_default();
            *values = [values[0] + exclusive, values[1] + value];
            row.calls = row.calls.saturating_add(calls);
        };
        add_to_path([&parents[..], std::slice::from_ref(&context_timer)].concat(), calls, 0.0);
        add_to_path([&parents[..], &[context_timer, Timer::from_sample(location)]].concat(), calls, value);
        // A thread that has no counter has only its samples for a total.
        if !counted.contains(&(get_thread_key(context), metric)) {
            add_to_path(Vec::new(), 0, value);
        }
    }
    for rows in threads.values_mut() {
        let calls: Vec<_> = rows
            .iter()
            .filter_map(|(path, row)| {
                Some((path.split_last().filter(|(leaf, _)| leaf.kind == TimerKind::Region)?.1.to_vec(), row.calls))
            })
            .collect();
        calls.into_iter().for_each(|(parent, calls)| rows.entry(parent).or_default().child_calls += calls);
        let root = rows.entry(Vec::new()).or_default();
        root.calls = root.calls.max(1);
    }
    threads
}

/// Names are not escaped, and readers split them at these.
fn sanitize_name(text: &str) -> String {
    text.replace(|char: char| char.is_control(), " ").replace('"', "'").replace("=>", "->").replace("[{", "[ {")
}

impl Timer {
    fn from_region(name: &str) -> Self {
        Self { name: sanitize_name(name), kind: TimerKind::Region }
    }

    fn from_context(region: Option<&Self>) -> Self {
        Self { name: format!("[CONTEXT] {}", region.map_or(ROOT, |region| &region.name)), kind: TimerKind::Context }
    }

    fn from_sample(location: &Location) -> Self {
        let function = sanitize_name(location.function.as_deref().unwrap_or("UNRESOLVED"));
        let file = sanitize_name(location.file.as_deref().or(location.get_module_path()).unwrap_or("UNKNOWN"));
        let line = location.line.unwrap_or(0);
        Self { name: format!("[SAMPLE] {function} [{{{file}}} {{{line}}}]"), kind: TimerKind::Sample }
    }
}

fn format_file(rows: &Thread, metric: &str) -> String {
    let mut flat = BTreeMap::<_, (u64, u64, [f64; 2])>::new();
    let get_values = |row: &Row| (row.calls, row.child_calls, row.values.get(metric).copied().unwrap_or_default());
    for (path, row) in rows {
        let sum = flat.entry(path.last()).or_default();
        let (calls, child_calls, values) = get_values(row);
        *sum = (
            sum.0.saturating_add(calls),
            sum.1.saturating_add(child_calls),
            [sum.2[0] + values[0], sum.2[1] + values[1]],
        );
    }
    let get_group = |leaf: Option<&Timer>| match leaf.map(|leaf| leaf.kind) {
        None => "TAU_DEFAULT",
        Some(TimerKind::Region) => "TAU_USER",
        Some(TimerKind::Context) => "TAU_SAMPLE_CONTEXT",
        Some(TimerKind::Sample) => "TAU_SAMPLE",
    };
    let flat = (flat.into_iter())
        .map(|(leaf, entry)| (leaf.map_or(ROOT, |leaf| &leaf.name).to_owned(), entry, get_group(leaf).to_owned()));
    let paths = rows.iter().filter(|(path, _)| !path.is_empty());
    let lines: Vec<_> = flat
        .chain(paths.map(|(path, row)| {
            (
                path.iter().fold(ROOT.to_owned(), |text, timer| text + " => " + &timer.name),
                get_values(row),
                format!("TAU_CALLPATH|{}", get_group(path.last())),
            )
        }))
        .collect();
    let metric = sanitize_name(metric).replace(' ', "_");
    let escaped = metric.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut text = format!(
        "{} templated_functions_MULTI_{metric}\n# Name Calls Subrs Excl Incl ProfileCalls # \
         <metadata><attribute><name>Metric Name</name><value>{escaped}</value></attribute></metadata>\n",
        lines.len()
    );
    // Hatchet takes only integers in the first row.
    for (index, (name, (calls, child_calls, [exclusive, inclusive]), group)) in lines.into_iter().enumerate() {
        let [exclusive, inclusive] =
            [exclusive, inclusive].map(|value| if index == 0 { value.round() } else { (value * 1e3).round() / 1e3 });
        let _ = writeln!(text, "\"{name}\" {calls} {child_calls} {exclusive} {inclusive} 0 GROUP=\"{group}\" ");
    }
    text + "0 aggregates\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_with_a_bracketed_name_is_a_child_call() {
        let mut profile = Profile::default();
        profile.counters.push(Counter {
            context: ExecutionContext { region: Some(Region::new_user("[SAMPLE] io")), ..ExecutionContext::default() },
            event: Counter::TIME.into(),
            calls: 3,
            inclusive: Some(0.0),
            ..Counter::default()
        });
        let (files, _) = format_files(&profile);
        let rows: Vec<_> = files[0].1.lines().skip(2).take(2).map(str::trim_end).collect();
        assert_eq!(
            rows,
            [r#"".TAU application" 1 3 0 0 0 GROUP="TAU_DEFAULT""#, r#""[SAMPLE] io" 3 0 0 0 0 GROUP="TAU_USER""#]
        );
    }
}
