//! Every metric by line, as the gzipped protocol buffer that pprof and its viewers read.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;
use stridescope_profile::{ExecutionContext, LibraryFunction, Location, Profile, Stack, Unit};

use crate::coverage::describe_coverage;
use crate::diagnostic::render_diagnostic;

/// The fields of `profile.proto` that are written. Texts are indices into `strings`.
#[derive(Message)]
struct PprofProfile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<PprofLocation>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    start_nanoseconds: i64,
    #[prost(int64, tag = "10")]
    nanoseconds: i64,
    #[prost(int64, repeated, tag = "13")]
    comments: Vec<i64>,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct PprofLocation {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, optional, tag = "4")]
    line: Option<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    number: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder {
    encoded: PprofProfile,
    strings: FxHashMap<String, i64>,
    functions: FxHashMap<(i64, i64), u64>,
    locations: FxHashMap<(u64, u32), u64>,
}

pub fn write_profile(out: &mut dyn Write, profile: &Profile) -> io::Result<()> {
    let metrics = profile.sum_by_metric();
    let mut builder = Builder::default();
    let mut sample_indices = FxHashMap::default();
    // The format requires the empty string at index 0.
    builder.intern_string("");
    for (metric, _) in &metrics {
        let unit = if metric.unit == Unit::Seconds { "nanoseconds" } else { metric.unit.get_name() };
        let sample_type = ValueType {
            name: builder.intern_string(&metric.format_name().to_lowercase().replace(' ', "_")),
            unit: builder.intern_string(unit),
        };
        builder.encoded.sample_types.push(sample_type);
    }
    profile.visit_measurements(|measure| {
        let Some(column) = metrics.iter().position(|&(metric, _)| metric == measure.metric) else { return };
        let key = (&**measure.location, measure.via, measure.callers, measure.context);
        let index = *sample_indices.entry(key).or_insert_with(|| builder.add_sample(key, metrics.len()));
        let value = &mut builder.encoded.samples[index].values[column];
        *value = value.saturating_add(
            (measure.amount * if measure.metric.unit == Unit::Seconds { 1e9 } else { 1.0 }).round() as i64,
        );
    });
    let coverage = describe_coverage(&profile.compute_coverage());
    let messages: Vec<_> = profile.diagnostics.iter().map(render_diagnostic).collect();
    let comments = profile.runs.first().map(|run| &run.command).into_iter().chain(&coverage).chain(&messages);
    builder.encoded.comments = comments.map(|comment| builder.intern_string(comment)).collect();
    let encoded = PprofProfile {
        default_sample_type: builder.encoded.sample_types.first().map_or(0, |first| first.name),
        start_nanoseconds: profile.runs.first().map_or(0, |run| (run.started_at as i64).saturating_mul(1_000_000_000)),
        nanoseconds: (profile.runs.iter().map(|run| run.wall_seconds).fold(0.0, f64::max) * 1e9) as i64,
        ..builder.encoded
    };
    let mut compressed = GzEncoder::new(out, Compression::fast());
    compressed.write_all(&encoded.encode_to_vec())?;
    compressed.finish().map(drop)
}

impl Builder {
    fn intern_string(&mut self, text: &str) -> i64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        self.encoded.strings.push(text.to_owned());
        *self.strings.entry(text.to_owned()).or_insert(self.encoded.strings.len() as i64 - 1)
    }

    fn intern_location(&mut self, function: &str, file: &str, line: u32) -> u64 {
        let name = self.intern_string(function);
        let file = self.intern_string(file);
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            let id = self.encoded.functions.len() as u64 + 1;
            self.encoded.functions.push(Function { id, name, file });
            id
        });
        *self.locations.entry((function, line)).or_insert_with(|| {
            let id = self.encoded.locations.len() as u64 + 1;
            self.encoded.locations.push(PprofLocation { id, line: Some(Line { function, number: line.into() }) });
            id
        })
    }

    fn add_sample(
        &mut self,
        (location, via, callers, context): (&Location, Option<&LibraryFunction>, Option<&Stack>, &ExecutionContext),
        metric_count: usize,
    ) -> usize {
        let frames = callers.into_iter().flat_map(Stack::iter).map(|frame| &*frame.location);
        let callee = via.map(|function| self.intern_location(&function.name, "", 0));
        let add_location = |location: &Location| {
            let function = location.function.as_deref().map_or_else(|| location.format_short_name(), str::to_owned);
            self.intern_location(&function, location.file.as_deref().unwrap_or_default(), location.line.unwrap_or(0))
        };
        let locations = callee.into_iter().chain(std::iter::once(location).chain(frames).map(add_location)).collect();
        let format_id = |number: Option<u32>| number.map(|number| number.to_string());
        let labels = [
            ("process", format_id(context.process)),
            ("thread", format_id(context.thread)),
            ("region", context.get_region_name().map(str::to_owned)),
        ];
        let labels = labels
            .into_iter()
            .filter_map(|(key, text)| Some(Label { text: self.intern_string(&text?), key: self.intern_string(key) }))
            .collect();
        self.encoded.samples.push(Sample { locations, values: vec![0; metric_count], labels });
        self.encoded.samples.len() - 1
    }
}
