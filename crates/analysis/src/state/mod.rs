//! What the driver maintains for all analyses: the symbols of the run, and each process's modules, heap and regions.

mod counter_table;
pub mod heap;
pub mod layout;
mod process;
pub mod regions;
pub mod sample_stack;
pub mod skid;
pub mod tail_call;
pub mod unwind;

use std::collections::BTreeSet;

use stridescope_symbols::{CallPathBuilder, FileSystem, Symbolizer};

use self::heap::{ExtentCache, ObjectTable};
pub use self::process::{Process, Thread, ThreadKey};
use self::skid::SkidCorrector;
use self::unwind::FrameRules;
use crate::loops::LoopTable;
use crate::run::Settings;

/// The settings, and the caches that all processes of the run share.
pub struct SharedState {
    pub settings: Settings,
    pub totals: RunTotals,
    pub symbolizer: Symbolizer,
    pub object_table: ObjectTable,
    pub extent_cache: ExtentCache,
    pub loops: LoopTable,
    pub skid: SkidCorrector,
    pub frame_rules: FrameRules,
    pub call_paths: CallPathBuilder,
}

#[derive(Default)]
pub struct RunTotals {
    pub pids: BTreeSet<u32>,
    /// The threads that were created, besides each process's first.
    pub created_threads: u32,
    pub threads_with_gaps: u32,
    pub has_unnumbered_threads: bool,
}

impl SharedState {
    pub fn new(settings: Settings, files: FileSystem) -> Self {
        Self {
            symbolizer: Symbolizer::with_file_system(settings.user_code.clone(), files),
            settings,
            totals: RunTotals::default(),
            object_table: ObjectTable::default(),
            extent_cache: ExtentCache::default(),
            loops: LoopTable::default(),
            skid: SkidCorrector::default(),
            frame_rules: FrameRules::default(),
            call_paths: CallPathBuilder::default(),
        }
    }
}
