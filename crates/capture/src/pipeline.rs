//! Passes events to the analysis driver and, under `--save-raw`, to the recording.

use stridescope_analysis::event::Event;
use stridescope_analysis::recording::Record;
use stridescope_analysis::{Driver, RunStatus, Settings, Tracer};
use stridescope_profile::{Name, Profile};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{FileSystem, SourceBuild, Sources};

use crate::raw_output::RawEncoder;

pub struct Pipeline {
    driver: Driver,
    files: FileSystem,
    encoder: Option<RawEncoder>,
}

/// A profile that still lacks its source lines.
pub type ProfileWithoutSources = (Profile, Vec<(Name, SourceBuild)>);

impl Pipeline {
    pub fn new(settings: Settings, tracer: Option<Tracer>, mut encoder: Option<RawEncoder>) -> Self {
        let files = if encoder.is_some() { FileSystem::new_logging() } else { FileSystem::Live };
        if let Some(encoder) = &mut encoder {
            encoder.add_record(Record::Settings(Box::new(settings.clone())), &[]);
            encoder.flush();
        }
        Self { driver: Driver::new(settings, files.clone(), tracer), files, encoder }
    }

    pub fn create_sources(&self) -> Sources {
        Sources::new(self.files.clone())
    }

    /// For an event that can only fail if the collector names an unknown process or thread.
    pub fn emit_event(&mut self, process: u32, event: Event) {
        let result = self.try_emit_event(process, event);
        debug_assert!(result.is_ok());
    }

    pub fn try_emit_event(&mut self, process: u32, event: Event) -> Result<(), CorruptData> {
        if let Some(encoder) = self.encode_file_records() {
            encoder.add_record(Record::Event(process, event.clone()), &[]);
        }
        self.driver.add_event(process, &event)
    }

    pub fn get_last_region_tag(&self, process: u32) -> RegionTag {
        self.driver.get_last_region_tag(process)
    }

    pub fn build_profile(&mut self, status: &RunStatus) -> ProfileWithoutSources {
        if let Some(encoder) = self.encode_file_records() {
            encoder.add_record(Record::Status(Box::new(status.clone())), &[]);
            encoder.flush();
        }
        (self.driver.build_profile(status), self.driver.get_source_builds().to_vec())
    }

    /// Call it once the last profile has its source lines.
    pub fn finish_recording(mut self) {
        self.encode_file_records();
        if let Some(encoder) = self.encoder {
            encoder.finish();
        }
    }

    /// Returns the encoder, if there is one.
    fn encode_file_records(&mut self) -> Option<&mut RawEncoder> {
        let encoder = self.encoder.as_mut()?;
        for (record, bytes) in self.files.take_records() {
            encoder.add_record(Record::File(record), &bytes);
        }
        Some(encoder)
    }
}
