//! Seeded property tests of all tables. The profiles are generated from the schema, so a new table is covered too.

mod files;
mod merging;
mod random_profile;
mod views;

use proptest::test_runner::{Config, RngSeed};
use stridescope_profile::{Diagnostic, Profile};
use stridescope_store::Output;

/// A profile is generated from a seed, which cannot be shrunk.
fn build_config(case_count: u32) -> Config {
    Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    }
}

fn render_diagnostic(diagnostic: &Diagnostic) -> String {
    format!("{diagnostic:?}")
}

fn write_profile(profile: &Profile) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    Output::from_path(&path).unwrap().write_profile(profile, render_diagnostic).unwrap();
    path
}
