//! The names of events: perf's, PAPI's presets and TAU's clocks.

use stridescope_protocol::counters::{PerfEvent, Source};

use super::pmu;

pub const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
pub const CACHE: u32 = 3;
pub const RAW: u32 = 4;

/// The wall time, which every region has.
pub const TIME: &str = stridescope_profile::Counter::TIME;

/// In the kernel's order. The first name of each is the one that perf prints.
const HARDWARE_NAMES: &[&[&str]] = &[
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const SOFTWARE_NAMES: &[&[&str]] = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
];
const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
const CACHE_OPERATIONS: [[&str; 2]; 3] =
    [["loads", "load-misses"], ["stores", "store-misses"], ["prefetches", "prefetch-misses"]];

const CLOCKS: [(&[&str], Source); 2] = [
    (&[TIME, "wall-time", "LINUX_TIMERS", "GET_TIME_OF_DAY", "P_WALL_CLOCK_TIME", "PAPI_TIME"], Source::WallClock),
    (&["cpu-time", "CPU_TIME", "P_VIRTUAL_TIME", "PAPI_VIRTUAL_TIME"], Source::ThreadClock),
];

/// The presets that map to a perf event, and the vendors on whose processors the two are equivalent.
const MAPPED_PRESETS: [(&str, &str, &[&str]); 12] = [
    ("TOT_CYC", "cycles", &[INTEL, AMD]),
    ("TOT_INS", "instructions", &[INTEL, AMD]),
    ("BR_INS", "branches", &[INTEL, AMD]),
    ("REF_CYC", "ref-cycles", &[INTEL]),
    ("BR_MSP", "branch-misses", &[AMD]),
    ("L3_TCA", "cache-references", &[INTEL]),
    ("L3_TCM", "cache-misses", &[INTEL]),
    ("LD_INS", "L1-dcache-loads", &[]),
    ("SR_INS", "L1-dcache-stores", &[]),
    ("L1_DCM", "L1-dcache-load-misses", &[]),
    ("TLB_DM", "dTLB-load-misses", &[]),
    ("TLB_IM", "iTLB-load-misses", &[]),
];
const INTEL: &str = "GenuineIntel";
const AMD: &str = "AuthenticAMD";

const PRESETS: &str = "L1_DCM L1_ICM L2_DCM L2_ICM L3_DCM L3_ICM L1_TCM L2_TCM L3_TCM CA_SNP CA_SHR CA_CLN CA_INV CA_ITV L3_LDM \
    L3_STM BRU_IDL FXU_IDL FPU_IDL LSU_IDL TLB_DM TLB_IM TLB_TL L1_LDM L1_STM L2_LDM L2_STM BTAC_M PRF_DM L3_DCH \
    TLB_SD CSR_FAL CSR_SUC CSR_TOT MEM_SCY MEM_RCY MEM_WCY STL_ICY FUL_ICY STL_CCY FUL_CCY HW_INT BR_UCN BR_CN \
    BR_TKN BR_NTK BR_MSP BR_PRC FMA_INS TOT_IIS TOT_INS INT_INS FP_INS LD_INS SR_INS BR_INS VEC_INS RES_STL \
    FP_STAL TOT_CYC LST_INS SYC_INS L1_DCH L2_DCH L1_DCA L2_DCA L3_DCA L1_DCR L2_DCR L3_DCR L1_DCW L2_DCW L3_DCW \
    L1_ICH L2_ICH L3_ICH L1_ICA L2_ICA L3_ICA L1_ICR L2_ICR L3_ICR L1_ICW L2_ICW L3_ICW L1_TCH L2_TCH L3_TCH \
    L1_TCA L2_TCA L3_TCA L1_TCR L2_TCR L3_TCR L1_TCW L2_TCW L3_TCW FML_INS FAD_INS FDV_INS FSQ_INS FNV_INS \
    FP_OPS SP_OPS DP_OPS VEC_SP VEC_DP REF_CYC";

/// The event that a name denotes.
#[derive(Clone, Debug, PartialEq)]
pub enum ResolvedEvent {
    Clock(Source),
    /// With the name that perf prints.
    Perf(String, PerfEvent),
    /// With the perf event that approximates it, if there is one.
    Preset(String, Option<(String, PerfEvent)>),
    /// Only libpapi can tell whether it exists.
    Other(String),
}

/// Every event that the kernel has a name for.
pub fn list_perf_events() -> Vec<(Vec<String>, PerfEvent)> {
    let create_event = |kind, config| PerfEvent { kind, config: [config, 0, 0] };
    let number_events = |kind, names: &'static [&[&str]]| {
        (0..).zip(names).map(move |(config, names)| {
            (names.iter().map(|&name| name.to_owned()).collect(), create_event(kind, config))
        })
    };
    let mut events: Vec<_> =
        number_events(SOFTWARE, SOFTWARE_NAMES).chain(number_events(HARDWARE, HARDWARE_NAMES)).collect();
    for (cache, cache_name) in (0..).zip(CACHES) {
        for (operation, results) in (0..).zip(CACHE_OPERATIONS) {
            events.extend((0..).zip(results).map(|(result, name)| {
                (vec![format!("{cache_name}-{name}")], create_event(CACHE, cache | operation << 8 | result << 16))
            }));
        }
    }
    events
}

fn find_perf_event(name: &str) -> Option<(String, PerfEvent)> {
    let (mut names, event) =
        list_perf_events().into_iter().find(|(names, _)| names.iter().any(|known| known.eq_ignore_ascii_case(name)))?;
    Some((names.swap_remove(0), event))
}

pub fn resolve_name(name: &str, vendor: &str) -> Result<ResolvedEvent, String> {
    if let Some((_, source)) =
        CLOCKS.iter().find(|(names, _)| names.iter().any(|known| known.eq_ignore_ascii_case(name)))
    {
        return Ok(ResolvedEvent::Clock(*source));
    }
    if let Some((name, event)) = find_perf_event(name) {
        return Ok(ResolvedEvent::Perf(name, event));
    }
    if let Some(config) =
        name.strip_prefix('r').and_then(|code| u64::from_str_radix(code.trim_start_matches("0x"), 16).ok())
    {
        return Ok(ResolvedEvent::Perf(name.to_owned(), PerfEvent { kind: RAW, config: [config, 0, 0] }));
    }
    if let Some((pmu, terms)) = name.strip_suffix('/').and_then(|name| name.split_once('/')) {
        return pmu::parse_event(pmu::PMU_DIRECTORY.as_ref(), pmu, terms)
            .map(|event| ResolvedEvent::Perf(name.to_owned(), event));
    }
    if let Some(native) = ["PAPI_NATIVE_", "PAPI_NATIVE:"].iter().find_map(|prefix| name.strip_prefix(prefix)) {
        return Ok(ResolvedEvent::Other(native.to_owned()));
    }
    let uppercase_name = name.to_ascii_uppercase();
    let Some(preset) =
        uppercase_name.strip_prefix("PAPI_").filter(|preset| PRESETS.split(' ').any(|known| known == *preset))
    else {
        return Ok(ResolvedEvent::Other(name.to_owned()));
    };
    let mapped = MAPPED_PRESETS.iter().find(|mapped| mapped.0 == preset);
    Ok(match mapped.and_then(|&(_, event, vendors)| Some((find_perf_event(event)?, vendors.contains(&vendor)))) {
        Some(((name, event), true)) => ResolvedEvent::Perf(name, event),
        // On AMD the kernel's last-level events are those of the second level.
        Some(_) if preset.starts_with("L3") => ResolvedEvent::Preset(uppercase_name, None),
        approximation => ResolvedEvent::Preset(uppercase_name, approximation.map(|(approximation, _)| approximation)),
    })
}

pub fn find_nearest_name(name: &str) -> String {
    let clocks = CLOCKS.iter().flat_map(|(names, _)| names.iter().map(|&name| name.to_owned()));
    let known = list_perf_events()
        .into_iter()
        .flat_map(|(names, _)| names)
        .chain(clocks)
        .chain(PRESETS.split(' ').map(|preset| format!("PAPI_{preset}")));
    let name: String = name.to_lowercase().chars().take(100).collect();
    known.min_by_key(|known| strsim::damerau_levenshtein(&known.to_lowercase(), &name)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_perf_event(name: &str, vendor: &str) -> (u32, u64) {
        match resolve_name(name, vendor) {
            Ok(ResolvedEvent::Perf(_, event)) => (event.kind, event.config[0]),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn event_names_resolve_to_kernel_constants() {
        use perf_event_open_sys::bindings::*;
        assert_eq!(resolve_perf_event("Ref-Cycles", AMD), (PERF_TYPE_HARDWARE, PERF_COUNT_HW_REF_CPU_CYCLES.into()));
        assert_eq!(resolve_perf_event("major-faults", AMD), (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS_MAJ.into()));
        assert_eq!(resolve_perf_event("dTLB-store-misses", AMD), (PERF_TYPE_HW_CACHE, 0x10103));
        assert_eq!(resolve_perf_event("r01c2", AMD), (PERF_TYPE_RAW, 0x1c2));
    }

    #[test]
    fn a_preset_is_mapped_only_where_it_is_equivalent() {
        assert_eq!(
            [resolve_perf_event("PAPI_L3_TCM", INTEL), resolve_perf_event("papi_br_msp", AMD)],
            [(HARDWARE, 3), (HARDWARE, 5)]
        );
        assert_eq!(resolve_name("PAPI_L3_TCM", AMD), Ok(ResolvedEvent::Preset("PAPI_L3_TCM".to_owned(), None)));
        assert!(
            matches!(resolve_name("PAPI_BR_MSP", INTEL), Ok(ResolvedEvent::Preset(_, Some((approximation, _)))) if approximation == "branch-misses")
        );
    }

    #[test]
    fn the_counter_page_has_the_kernel_layout() {
        use std::mem::offset_of;
        type KernelPage = perf_event_open_sys::bindings::perf_event_mmap_page;
        type CounterPage = stridescope_counters::page::Page;
        macro_rules! assert_same_offsets {
            ($($field:ident)*) => { $(assert_eq!(offset_of!(CounterPage, $field), offset_of!(KernelPage, $field));)* };
        }
        assert_same_offsets!(lock index offset time_enabled time_running pmc_width time_shift time_mult time_offset);
    }
}
