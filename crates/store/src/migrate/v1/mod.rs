//! Format version 1, which release 0.1.0 wrote. It has no checksums, and stores most entities as display text.

mod findings;
mod notes;
mod reader;
mod rows;
mod text;

use std::sync::Arc;

use rusqlite::Connection;
use stridescope_profile::{AccessStream, Name, Profile, Run};

use self::reader::Reader;
use self::text::TextParser;
use crate::Corruption;

pub fn read_runs(database: &Connection) -> Result<Vec<Run>, Corruption> {
    Reader::new(database)?.read_table("runs", rows::read_run)
}

pub fn read_profile(database: &Connection) -> Result<Profile, Corruption> {
    let reader = &mut Reader::new(database)?;
    read_entities(reader)?;
    let sources = reader.read_table("source_lines", |row| {
        Ok(((row.get_value("file")?, row.get_value("line")?), row.get_value("text")?))
    })?;
    let messages: Vec<String> = reader.read_table("note_texts", |row| row.get_value("message"))?;
    // The tables that version 1 lacks stay empty.
    let mut profile = Profile {
        runs: reader.read_table("runs", rows::read_run)?,
        time: reader.read_table("time_samples", rows::read_time)?,
        streams: read_streams(reader)?,
        faults: reader.read_table("fault_counts", rows::read_fault)?,
        sharing: reader.read_table("sharing_sides", rows::read_sharing)?,
        objects: reader.read_table("object_sizes", rows::read_object)?,
        transfers: reader.read_table("transfer_counts", rows::read_transfer)?,
        mappings: reader.read_table("mapping_counts", rows::read_mapping)?,
        kernels: reader.read_table("kernel_counts", rows::read_kernel)?,
        mirror_clauses: reader.read_table("mirror_clause_counts", rows::read_mirror_clause)?,
        lanes: reader.read_table("lane_counts", rows::read_lanes)?,
        counters: reader.read_table("region_counts", rows::read_counter)?,
        samples: reader.read_table("event_samples", rows::read_sample)?,
        spreads: reader.read_table("rank_spreads", rows::read_spread)?,
        traces: reader.read_table("trace_counts", rows::read_trace)?,
        findings: reader.read_table("ranked_findings", rows::read_finding)?,
        diagnostics: messages.iter().map(|message| notes::migrate_note(message)).collect(),
        sources: sources.into_iter().collect(),
        ..Profile::default()
    };
    profile.derive_call_times();
    findings::migrate_findings(&mut profile);
    Ok(profile)
}

fn read_entities(reader: &mut Reader) -> Result<(), Corruption> {
    reader.entities.names = reader.read_table("names", |row| {
        row.check_id()?;
        row.get_value::<String>("name").map(Name::from)
    })?;
    let parallel_regions =
        list_parallel_regions(reader.database).map_err(|cause| Corruption::in_table("region_counts", cause))?;
    reader.entities.parser = TextParser::new(parallel_regions);
    reader.entities.locations = reader.read_table("places", |row| {
        row.check_id()?;
        rows::read_location(row).map(Arc::new)
    })?;
    reader.entities.parser.add_locations(&reader.entities.locations);
    Ok(())
}

fn list_parallel_regions(database: &Connection) -> rusqlite::Result<Vec<Name>> {
    let mut query = database.prepare(
        "SELECT name FROM names
         WHERE id IN (SELECT region FROM region_counts WHERE parallel UNION SELECT parallel FROM time_samples)",
    )?;
    query.query_map([], |row| row.get::<_, String>("name").map(Name::from))?.collect()
}

fn read_streams(reader: &mut Reader) -> Result<Vec<AccessStream>, Corruption> {
    let mut streams = reader.read_table("walks", |row| {
        row.check_id()?;
        rows::read_stream(row)
    })?;
    reader.read_table("walk_instructions", |row| {
        row.get_parent("walk", &mut streams)?.instructions.push(rows::read_instruction(row)?);
        Ok(())
    })?;
    reader.read_table("walk_strides", |row| {
        row.get_parent("walk", &mut streams)?.strides.push(rows::read_stride_bin(row)?);
        Ok(())
    })?;
    Ok(streams)
}
