//! The rows of ISPC's instrumentation callback, from a process's counter table.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::CounterDiagnostic;
use stridescope_profile::{Construct, LaneSource, Lanes, Location, Name, Profile};
use stridescope_protocol::counter_table::{LaneSite, WidthSource};
use stridescope_protocol::message::CodeAddress;
use stridescope_protocol::region::RegionTag;
use stridescope_symbols::{FileAddress, Statements, Symbolizer};
use zerocopy::IntoBytes;

use super::Analysis;
use crate::run::RunStatus;
use crate::state::Process;
use crate::state::SharedState;
use crate::state::layout::ResolveAddress;

#[derive(Default)]
pub struct IspcAnalysis {
    /// By the callback's file, line and note. The copies of one site have the location of the first.
    locations: FxHashMap<(Name, u32, Name), Lanes>,
    statements: FxHashMap<Name, Statements>,
}

impl Analysis for IspcAnalysis {
    fn add_process_rows(&mut self, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        for (site, text) in process.counter_table.list_records().filter_map(|record| record.parse::<LaneSite>()) {
            self.add_row(site, text.as_bytes(), process, &mut shared.symbolizer, profile);
        }
    }

    fn complete_profile(&self, _: &RunStatus, _: &SharedState, profile: &mut Profile) {
        drop_instrumentation(profile);
    }
}

impl IspcAnalysis {
    fn add_row(
        &mut self,
        site: &LaneSite,
        text: &[u8],
        process: &Process,
        symbolizer: &mut Symbolizer,
        profile: &mut Profile,
    ) {
        let Some((file, note)) =
            text.get(..site.get_text_bytes()).and_then(|text| text.split_at_checked(site.file_bytes as usize))
        else {
            return;
        };
        let [file, note] = [file, note].map(|text| Name::from(String::from_utf8_lossy(text)));
        let caller = symbolizer.resolve_address(&process.layout.modules, CodeAddress(site.caller));
        let caller = symbolizer.get_site(caller);
        let module = caller
            .module
            .and_then(|module| symbolizer.get_module(module).symbols.as_ref().ok())
            .zip(caller.pc.map(FileAddress));
        let row = self.locations.entry((file.clone(), site.get_line(), note.clone())).or_insert_with(|| {
            // The callback has the path from the command line, and the other tables have that of the debug information.
            let path_suffix = file.trim_start_matches(['.', '/']);
            let frames = module.map_or(Vec::new(), |(module, pc)| module.find_frames(pc));
            let frame =
                frames.iter().find(|frame| frame.file.as_ref().is_some_and(|known| known.ends_with(path_suffix)));
            let path = frame
                .and_then(|frame| frame.file.clone())
                .filter(|_| !path_suffix.ends_with("stdlib.ispc"))
                .unwrap_or(file);
            let function = frame.map_or(&caller.location.function, |frame| &frame.function).clone();
            let location = Location {
                file: Some(path.clone()),
                line: Some(site.get_line()),
                function,
                module: caller.location.module.clone(),
            };
            let lines = Construct::from_note(&note).and_then(|construct| {
                self.statements
                    .entry(path)
                    .or_insert_with_key(|path| Statements::from_file(&symbolizer.files, path))
                    .find_lines(construct, site.get_line())
            });
            Lanes {
                statement: lines
                    .as_ref()
                    .map(|lines| Arc::new(Location { line: Some(*lines.start()), ..location.clone() })),
                last_line: lines.filter(|lines| !lines.is_empty()).map(|lines| *lines.end()),
                location: Arc::new(location),
                source: LaneSource::Ispc,
                note: Some(note),
                is_exact: true,
                ..Lanes::default()
            }
        });
        let width = match site.width_source == WidthSource::User as u64 {
            true => Some(site.get_width()),
            false => module.and_then(|(module, pc)| module.find_gang_width(pc)),
        };
        if width.is_none() {
            profile.add_diagnostic(CounterDiagnostic::GangWidthInferred);
        }
        profile.lanes.extend((site.calls > 0).then(|| Lanes {
            context: process.build_context(site.thread.try_into().ok(), RegionTag((site.region_and_line >> 32) as u32)),
            pc: caller.pc,
            width: width.unwrap_or(site.get_width()),
            calls: site.calls,
            all_off: site.all_off,
            active_lanes: site.active_lanes,
            ..row.clone()
        }));
    }
}

/// An instrumented function's callbacks are more precise than its machine code. Their own accesses are not the
/// program's.
fn drop_instrumentation(profile: &mut Profile) {
    let rows = &mut profile.lanes;
    let scope = |row: &Lanes| (row.location.module.clone(), row.location.function.clone());
    let instrumented: rustc_hash::FxHashSet<_> =
        rows.iter().filter(|row| row.source == LaneSource::Ispc).map(scope).collect();
    rows.retain(|row| {
        row.source != LaneSource::Code || !instrumented.contains(&scope(row)) && !row.location.is_instrumentation()
    });
    profile.streams.retain(|stream| !stream.location.is_instrumentation());
}
