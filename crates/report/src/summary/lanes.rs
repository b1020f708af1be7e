//! The vector width of each line's code, and the ISPC sites with the most idle lanes.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use stridescope_profile::units::{format_digits, format_percent};
use stridescope_profile::{LaneSource, Location, Profile};

use super::Layout;
use crate::terminal::{truncate_end, truncate_middle, write_columns};

/// For each line, the vector width that processes most of its elements, and the fraction of active lanes.
pub fn label_vector_widths(profile: &Profile) -> FxHashMap<&Location, String> {
    let mut widths = FxHashMap::<_, FxHashMap<u32, [f64; 2]>>::default();
    for row in profile.lanes.iter().filter(|row| row.source == LaneSource::Code) {
        let [slots, active] = widths.entry(&*row.location).or_default().entry(row.width).or_default();
        *slots += row.count_slots();
        *active += row.active_lanes as f64;
    }
    let format_label = |widths: FxHashMap<u32, [f64; 2]>| match widths
        .into_iter()
        .max_by_key(|&(width, [slots, _])| (slots as u64, width))
    {
        None | Some((1, _)) => "scalar".to_owned(),
        Some((width, [slots, active])) if active < 0.95 * slots => {
            format!("x{width}, {} active", format_percent(active / slots))
        }
        Some((width, _)) => format!("x{width}"),
    };
    widths.into_iter().map(|(location, widths)| (location, format_label(widths))).collect()
}

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let mut sites = FxHashMap::<_, [u64; 3]>::default();
    // The masks of `break` and `continue` are taken after the lanes have left.
    for row in profile.lanes.iter().filter(|row| row.get_construct().is_some()) {
        let sums = sites.entry((&*row.location, row.note.as_deref(), row.width)).or_default();
        sums.iter_mut()
            .zip([row.calls, row.all_off, row.active_lanes])
            .for_each(|(sum, count)| *sum = sum.saturating_add(count));
    }
    let mut sites: Vec<_> = sites.into_iter().collect();
    sites.sort_by_key(|&(key, [calls, _, active])| {
        (std::cmp::Reverse(calls.saturating_mul(key.2.into()).saturating_sub(active)), key)
    });
    if sites.is_empty() {
        return Ok(());
    }
    let mut cells =
        vec![["calls", "width", "active lanes", "all off", "source line", "note"].map(str::to_owned).to_vec()];
    for &((location, note, width), [calls, all_off, active]) in sites.iter().take(layout.max_lines) {
        cells.push(vec![
            format_digits(calls),
            width.to_string(),
            format_percent(active as f64 / (calls as f64 * f64::from(width))),
            format_percent(all_off as f64 / calls as f64),
            truncate_middle(&location.format_short_name(), 30),
            truncate_end(note.unwrap_or_default(), 34),
        ]);
    }
    writeln!(out, "\nISPC sites, by idle lanes ({} of {})", cells.len() - 1, sites.len())?;
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 4)
}
