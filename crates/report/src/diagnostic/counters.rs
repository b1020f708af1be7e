//! The messages of diagnostics about counters, regions, page faults and lanes.

use stridescope_profile::diagnostic::CounterDiagnostic;
use stridescope_profile::get_file_name;
use stridescope_profile::units::format_plural;

pub fn render_message(diagnostic: &CounterDiagnostic) -> String {
    use CounterDiagnostic::*;
    match diagnostic {
        EventNotCounted { event, reason, variable } => {
            format!("{event} was not counted: {reason}.{}", describe_origin(variable))
        }
        EventNotSampled { event, reason, variable } => {
            format!("{event} was not sampled: {reason}.{}", describe_origin(variable))
        }
        EventApproximated { event, perf_event } => format!(
            "{event} needs libpapi on this processor, so perf's {perf_event} was counted, which only \
             approximates it."
        ),
        VariableIgnored { variable, reason } => format!("{variable} was ignored: {reason}."),
        SamplingDenied { reason } => format!("No event was sampled, as {reason}."),
        InstrumentedCounters => "Under --exact, clocks and hardware counters count the instrumented program.".into(),
        BurstsDisabled => {
            "Access patterns, sharing and lanes were not measured, as that would perturb these counters. Run \
             again without them."
                .into()
        }
        CountersMultiplexed => {
            "Counters were multiplexed, so their counts are scaled estimates. `running` has the fraction of \
             the time that each was scheduled."
                .into()
        }
        CounterNotScheduled { event } => format!(
            "{event} was not counted in some regions, as it was never scheduled on the processor. Count fewer \
             events at once."
        ),
        CounterLost { event } => format!(
            "{event} was not counted on some threads: it could not be opened there, or the program closed it. \
             Raise `ulimit -Hn`."
        ),
        UnmatchedRegionEnd { region, count } => format!(
            "The region \"{region}\" was ended {} on a thread where it was not open. Those calls were ignored.",
            format_plural(*count, "time", "times")
        ),
        MissingRegionEnd { region, count } => format!(
            "The region \"{region}\" was begun {} without an end, so it lasted as long as the enclosing region \
             or thread.",
            format_plural(*count, "time", "times")
        ),
        TooManyRegions { max_region_count } => {
            format!("A process's regions after its first {max_region_count} names are counted together.")
        }
        RegionLogOverflow => {
            "Some page faults or samples have no region, as the log of region changes overflowed.".into()
        }
        FaultSamplingDenied { reason } => {
            format!("Page faults were counted, but have no source lines or objects, as {reason}.")
        }
        LostFaultSamples { count } => format!(
            "The ring buffer overflowed, and lost {}. The total is correct, and the counts by line are \
             estimates.",
            format_plural(*count, "page fault", "page faults")
        ),
        FaultsBeyondLimits { count } => format!(
            "No source line is known for {}, as not all processors could be monitored; raise the hard limits \
             of `ulimit -n` and `ulimit -l`.",
            format_plural(*count, "page fault", "page faults")
        ),
        FaultsOutsideAffinity { count } => format!(
            "No source line is known for {}, as the program ran on processors that its rank was not bound to; \
             let the launcher bind it to those.",
            format_plural(*count, "page fault", "page faults")
        ),
        GangWidthInferred => "ISPC's gang width is not known without -g, so it was inferred from the masks. \
             STRIDESCOPE_GANG_WIDTH overrides it."
            .into(),
        IspcCallbackOverridden { module } => format!(
            "ISPC's callbacks were not counted. If {} defines its own ISPCInstrument, link it with \
             `$(stridescope flags)` instead.",
            get_file_name(module)
        ),
    }
}

fn describe_origin(variable: &Option<String>) -> String {
    variable.as_ref().map(|variable| format!(" It was requested by {variable}.")).unwrap_or_default()
}
