//! The report of ISPC's example callback, with the true widths.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::vec::Vec;

use stridescope_protocol::counter_table::WidthSource;

use super::width::SiteText;
use super::{Registry, with_registry};

/// By `file(line) - note`, whose bytes give the order.
pub type Totals = BTreeMap<Vec<u8>, Total>;

#[derive(Clone, Copy, Default)]
pub struct Total {
    calls: u64,
    all_off: u64,
    active_lanes: u64,
    lanes: u64,
    is_width_lower_bound: bool,
}

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
}

pub(super) fn compute_totals(registry: &Registry) -> Totals {
    let mut totals = registry.inherited.clone();
    for &site in &registry.sites {
        // SAFETY: sites are never freed. Another thread may be counting, and each word is read whole.
        let (site, text) = unsafe { (site.read_volatile(), SiteText::from_site(site)) };
        let total = totals
            .entry([text.file, format!("({:04}) - ", text.line as i32).as_bytes(), text.note].concat())
            .or_default();
        total.calls += site.calls;
        total.all_off += site.all_off;
        total.active_lanes += site.active_lanes;
        total.lanes += site.calls * u64::from(site.get_width());
        total.is_width_lower_bound |= site.width_source == WidthSource::Masks as u64;
    }
    totals
}

pub fn print_on_request() {
    // SAFETY: it is libc's stream, which keeps the lines in order with the program's own.
    unsafe { print_totals(stdout) }
}

pub fn print_at_exit() {
    // SAFETY: it is libc's stream.
    unsafe {
        libc::fputs(c"stridescope: ISPC lane use, with gang widths inferred from the masks:\n".as_ptr(), stderr);
        print_totals(stderr);
    }
}

/// # Safety
/// The stream is open.
unsafe fn print_totals(stream: *mut libc::FILE) {
    let totals = with_registry(|registry| {
        registry.has_printed = true;
        compute_totals(registry)
    });
    for (name, total) in totals.iter().filter(|(_, total)| total.calls > 0) {
        // In single precision, to round as the original does.
        let percent = |part: u64, whole: u64| f64::from(100.0 * part as f32 / whole as f32);
        // SAFETY: the arguments match the format.
        unsafe {
            libc::fprintf(
                stream,
                c"%.*s: %lu calls (%lu / %.2f%% all off!), %.2f%% active lanes\n".as_ptr(),
                name.len() as i32,
                name.as_ptr(),
                total.calls,
                total.all_off,
                percent(total.all_off, total.calls),
                percent(total.active_lanes, total.lanes),
            )
        };
    }
    if totals.values().any(|total| total.is_width_lower_bound) {
        let warning = c"stridescope: the gang width was inferred from the masks, and may be larger; STRIDESCOPE_GANG_WIDTH sets it\n";
        // SAFETY: it is libc's stream.
        unsafe { libc::fputs(warning.as_ptr(), stderr) };
    }
}
