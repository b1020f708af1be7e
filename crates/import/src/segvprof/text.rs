//! The text report: the page trace, then a table for each region and statistic.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use stridescope_profile::get_file_name;

use super::{Report, Site, View};
use crate::faults::{Count, Statistic, TOTAL};

/// Escapes control characters in users' text.
type Escape<'a> = &'a dyn Fn(&str) -> String;

/// The rows that a view sums the sites into, in the order that breaks ties.
struct Rows {
    /// For each site, its row.
    row_by_site: Vec<u32>,
    /// For each row, its columns after the count and the process.
    texts: Vec<String>,
    heading: String,
}

impl Site {
    fn format_function(&self, escape: Escape) -> String {
        escape(self.frame.function.as_deref().unwrap_or_default())
    }

    fn format_location(&self, view: &View, escape: Escape) -> String {
        let format_path = |path: &str| match () {
            () if !view.has_full_paths => get_file_name(path).to_owned(),
            // addr2line puts the compilation's directory before a relative one, even if they are the same.
            () if path.starts_with("./") && !path.starts_with("././") => format!("./{path}"),
            () => path.to_owned(),
        };
        escape(&match (&self.frame.file, self.frame.line, &self.module) {
            (Some(file), Some(line), _) => format!("{}:{line}", format_path(file)),
            (.., Some(module)) if self.frame.function.is_some() => format_path(module),
            (.., Some(module)) => format!("{}+{:#x}", format_path(module), self.offset),
            (.., None) => format!("{:#x}", self.pc),
        })
    }
}

impl Report {
    pub fn write_text(&self, out: &mut dyn Write, view: &View, escape: Escape) -> io::Result<()> {
        let max_function_width =
            self.sites.iter().map(|site| site.format_function(escape).chars().count()).max().unwrap_or(0);
        let widths = [
            self.sites.iter().map(|site| format!("{:#010x}", site.pc).len()).max().unwrap_or(10),
            max_function_width.max("Function".len()),
        ];
        out.write_all(self.gprof_text.as_bytes())?;
        self.write_trace(out, view, widths, escape)?;
        let rows = self.build_rows(view, widths, escape);
        for (region, statistics) in self.group_by_region() {
            writeln!(out, "{}", escape(region))?;
            let mut by_name = BTreeMap::<_, Vec<_>>::new();
            statistics
                .iter()
                .for_each(|&statistic| by_name.entry(Reverse(statistic.name.as_str())).or_default().push(statistic));
            // A `Total` in the profile already is the sum of the others.
            let stored_total = by_name.remove(&Reverse(TOTAL));
            let total = if by_name.is_empty() {
                stored_total.unwrap_or_default()
            } else {
                by_name.values().flatten().copied().collect()
            };
            for (Reverse(name), statistics) in std::iter::once((Reverse(TOTAL), total)).chain(by_name) {
                write_table(out, &escape(name), statistics, &rows, view)?;
            }
        }
        Ok(())
    }

    fn write_trace(
        &self,
        out: &mut dyn Write,
        view: &View,
        [pc_width, function_width]: [usize; 2],
        escape: Escape,
    ) -> io::Result<()> {
        if self.trace.is_empty() {
            return Ok(());
        }
        let function_width = function_width + 4;
        writeln!(
            out,
            "Trace:\nProc   Type Page            {:pc_width$}  {:function_width$} Source Location",
            "PC address", "Function"
        )?;
        for run in &self.trace {
            let site = &self.sites[run.pc as usize];
            let [low, high] = run.pages;
            let pages = if low == high { low.to_string() } else { format!("{low}-{high}") };
            let pc = format!("{:#010x}", site.pc);
            let function = site.format_function(escape);
            let location = site.format_location(view, escape);
            writeln!(
                out,
                "{:<5} {:>5} {pages:15} {pc:pc_width$}  {function:function_width$} {location}",
                run.process, run.kind
            )?;
        }
        writeln!(out, "\n")
    }

    fn build_rows(&self, view: &View, [pc_width, function_width]: [usize; 2], escape: Escape) -> Rows {
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for (index, site) in self.sites.iter().enumerate() {
            let function = site.format_function(escape);
            let location = site.format_location(view, escape);
            let pc = if view.is_by_pc { format!("{:#0pc_width$x} ", site.pc) } else { String::new() };
            let text = format!("{pc}{function:function_width$} {location}");
            rows.entry((&site.frame.file, site.frame.line, function, text)).or_default().push(index);
        }
        let mut row_by_site = vec![0; self.sites.len()];
        let mut texts = Vec::new();
        for ((.., text), sites) in rows {
            sites.into_iter().for_each(|site| row_by_site[site] = texts.len() as u32);
            texts.push(text);
        }
        let process = if view.is_by_process { " Proc " } else { "" };
        let pc = if view.is_by_pc { format!("{:pc_width$} ", "PC address") } else { String::new() };
        Rows {
            row_by_site,
            texts,
            heading: format!("{process}{pc}{:function_width$} Source Location/Library", "Function"),
        }
    }
}

fn write_table(
    out: &mut dyn Write,
    name: &str,
    mut statistics: Vec<&Statistic>,
    rows: &Rows,
    view: &View,
) -> io::Result<()> {
    let get_process = |statistic: &Statistic| if view.is_by_process { statistic.process } else { 0 };
    statistics.sort_by_key(|statistic| get_process(statistic));
    let mut sums = vec![None::<u64>; rows.texts.len()];
    let mut used_rows = Vec::new();
    let mut table = Vec::new();
    for process_statistics in statistics.chunk_by(|a, b| get_process(a) == get_process(b)) {
        for &Count { pc, count } in process_statistics.iter().flat_map(|statistic| &statistic.counts) {
            let row = rows.row_by_site[pc as usize];
            let sum = sums[row as usize].get_or_insert_with(|| {
                used_rows.push(row);
                0
            });
            *sum = sum.saturating_add(count);
        }
        table.extend(
            used_rows
                .drain(..)
                .map(|row| (Reverse(sums[row as usize].take().unwrap_or(0)), get_process(process_statistics[0]), row)),
        );
    }
    table.sort_unstable();
    let sum_counts = |rows: &[(Reverse<u64>, u32, u32)]| rows.iter().fold(0u64, |sum, row| sum.saturating_add(row.0.0));
    let (shown, hidden) = table.split_at(table.partition_point(|row| row.0.0 >= view.threshold));
    let total = sum_counts(&table);
    let width = sum_counts(&table).to_string().len().max(10);
    writeln!(out, "{name}:")?;
    if !shown.is_empty() {
        writeln!(out, "{:>width$} {}", "Count", rows.heading)?;
    }
    let mut line = Vec::new();
    let mut digits = itoa::Buffer::new();
    for &(Reverse(count), process, row) in shown {
        line.clear();
        for (number, width) in
            [(count, width), (process.into(), 5)].into_iter().take(1 + usize::from(view.is_by_process))
        {
            let digits = digits.format(number);
            line.extend(
                std::iter::repeat_n(b' ', width.saturating_sub(digits.len())).chain(digits.bytes()).chain(*b" "),
            );
        }
        line.extend_from_slice(rows.texts[row as usize].as_bytes());
        line.push(b'\n');
        out.write_all(&line)?;
    }
    if sum_counts(hidden) > 0 {
        let percent = u128::from(sum_counts(hidden)) * 100 / u128::from(total);
        let locations = if hidden.len() == 1 { "location" } else { "locations" };
        writeln!(
            out,
            "{:width$} ({percent}%) at {} {locations} below the threshold of {}.",
            sum_counts(hidden),
            hidden.len(),
            view.threshold
        )?;
    }
    writeln!(out, "{total:width$} Grand Total\n")
}
