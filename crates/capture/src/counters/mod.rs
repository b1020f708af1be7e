//! Turns the user's events into counters that work on this machine, before the program starts.

mod events;
mod papi;
mod pmu;
mod probe;
mod request;

use std::cell::OnceCell;
use std::ffi::CString;

use stridescope_analysis::{CounterEvent, CounterPlan, CounterSlot};
use stridescope_profile::Name;
use stridescope_profile::diagnostic::CounterDiagnostic;
use stridescope_protocol::counters::{Counter, MAX_COUNTERS, PerfEvent, Setup, Source, domain};
use stridescope_protocol::text::FixedCString;
use zerocopy::FromZeros;

use self::events::{CACHE, HARDWARE, RAW, ResolvedEvent, SOFTWARE};
use self::papi::ProbeResult;
pub use self::request::Request;

const CONTEXT_SWITCHES: u64 = 3;
const MIGRATIONS: u64 = 4;

/// What will be counted and sampled.
#[derive(Clone)]
pub struct Plan {
    pub setup: Box<Setup>,
    /// In the user's order, with those that cannot be counted.
    pub events: Vec<CounterEvent>,
    /// The perf events that the collector samples, each with its period.
    pub sampled: Vec<(Name, Counter)>,
    pub diagnostics: Vec<CounterDiagnostic>,
}

struct Planner {
    plan: Plan,
    domain: u32,
    papi_library: OnceCell<Option<CString>>,
    /// PAPI's component of each group that is one of its sets.
    components: Vec<(u8, u32)>,
}

/// Why an event is not counted: the request is invalid, or this machine does not support it.
enum Failure {
    InvalidRequest(String),
    Unsupported(String),
}

impl Plan {
    pub fn new(request: &Request) -> Result<Self, String> {
        let plan = Self {
            setup: Box::new(Setup::new_zeroed()),
            events: Vec::new(),
            sampled: Vec::new(),
            diagnostics: request.diagnostics.clone(),
        };
        let domain = if request.domain == 0 { domain::USER } else { request.domain };
        let mut planner = Planner { plan, domain, papi_library: OnceCell::new(), components: Vec::new() };
        let counted = request.counted.iter().map(|name| (name, None, request.counted_variable));
        let sampled = request.sampled.iter().map(|(name, period)| (name, Some(*period), request.sampled_variable));
        let mut events: Vec<_> = counted.chain(sampled).collect();
        // The options' events have priority under the limit.
        events.sort_by_key(|(_, _, variable)| variable.is_some());
        for (index, (name, period, variable)) in events.into_iter().enumerate() {
            let result = match period {
                _ if index >= MAX_COUNTERS => {
                    Err(Failure::InvalidRequest(format!("the number of events exceeds the limit of {MAX_COUNTERS}")))
                }
                None => planner.add_counted_event(name, 0),
                Some(period) => planner.add_sampled_event(name, period),
            };
            let reason = match result {
                Ok(()) => continue,
                Err(Failure::InvalidRequest(message)) if variable.is_none() => return Err(message),
                Err(Failure::InvalidRequest(reason) | Failure::Unsupported(reason)) => reason,
            };
            let event = name.clone();
            let variable = variable.map(str::to_owned);
            planner.plan.diagnostics.push(match period {
                Some(_) => CounterDiagnostic::EventNotSampled { event, reason, variable },
                None => CounterDiagnostic::EventNotCounted { event, reason, variable },
            });
        }
        Ok(planner.plan)
    }

    pub(crate) fn describe_for_analysis(&self) -> CounterPlan {
        let describe_slot = |&Counter { event, group, is_multiplexed, period, .. }: &Counter| CounterSlot {
            event,
            group,
            is_multiplexed,
            period,
        };
        CounterPlan {
            events: self.events.clone(),
            counters: self.setup.get_counters().iter().map(describe_slot).collect(),
            sampled: self.sampled.iter().map(|(name, _)| name.clone()).collect(),
            is_perturbed_by_bursts: self.is_disturbed_by_bursts(),
            diagnostics: self.diagnostics.clone(),
        }
    }

    /// Whether translated code would add to a counter. It takes no page faults, and software events count little else.
    pub fn is_disturbed_by_bursts(&self) -> bool {
        let is_software = |counter: &Counter| match counter.source {
            Source::Perf => counter.perf.kind == SOFTWARE,
            source => source != Source::Papi,
        };
        !self.setup.get_counters().iter().all(is_software)
    }
}

impl Planner {
    fn resolve_event(&self, name: &str) -> Result<(ResolvedEvent, Counter), Failure> {
        let (stem, domain) = request::split_modifiers(name);
        let resolved = events::resolve_name(stem, &read_cpu_vendor())
            .map_err(|reason| Failure::InvalidRequest(format!("cannot count {name}: {reason}")))?;
        Ok((resolved, Counter { domain: domain.unwrap_or(self.domain), ..Counter::new_zeroed() }))
    }

    /// `period` is for PAPI's samples, or 0.
    fn add_counted_event(&mut self, name: &str, period: u64) -> Result<(), Failure> {
        let (resolved, mut counter) = self.resolve_event(name)?;
        if let Some(event) = self.plan.events.iter().position(|event| *event.name == *name) {
            let Some(position) =
                self.plan.setup.get_counters().iter().position(|counter| counter.event as usize == event && period > 0)
            else {
                return Ok(());
            };
            self.plan.setup.counters[position].period = period;
            return Ok(());
        }
        let create_length_error =
            || Failure::InvalidRequest(format!("the name of the event {name} is longer than the limit of 127 bytes"));
        counter.event = self.plan.events.len() as u32;
        counter.period = period;
        self.plan.setup.names[counter.event as usize] =
            FixedCString::new(name.as_bytes()).ok_or_else(create_length_error)?;
        let standard_name = match &resolved {
            ResolvedEvent::Clock(Source::WallClock) => events::TIME,
            ResolvedEvent::Clock(_) => "cpu-time",
            ResolvedEvent::Perf(name, _) | ResolvedEvent::Preset(name, _) | ResolvedEvent::Other(name) => name,
        };
        self.plan.events.push(CounterEvent {
            name: name.into(),
            standard_name: standard_name.into(),
            is_clock: matches!(resolved, ResolvedEvent::Clock(_)),
        });
        match resolved {
            ResolvedEvent::Clock(source) => self.add_counter(Counter { source, ..counter }, None),
            ResolvedEvent::Perf(_, perf) if (perf.kind, perf.config[0]) == (SOFTWARE, CONTEXT_SWITCHES) => {
                self.add_counter(Counter { source: Source::ContextSwitches, ..counter }, None)
            }
            ResolvedEvent::Perf(_, perf) => self.add_perf(counter, perf),
            ResolvedEvent::Preset(preset, approximation) => self.add_papi(counter, &preset, true).or_else(|failure| {
                let Some((approximation, perf)) = approximation.filter(|_| period == 0) else { return Err(failure) };
                self.add_perf(counter, perf)?;
                self.plan.events[counter.event as usize] = CounterEvent {
                    name: format!("{name} (as {approximation})").into(),
                    standard_name: approximation.as_str().into(),
                    is_clock: false,
                };
                self.plan
                    .diagnostics
                    .push(CounterDiagnostic::EventApproximated { event: name.to_owned(), perf_event: approximation });
                Ok(())
            }),
            ResolvedEvent::Other(native) => self.add_papi(counter, &native, false),
        }
    }

    fn add_sampled_event(&mut self, name: &str, period: Option<u64>) -> Result<(), Failure> {
        let (perf, counter) = match self.resolve_event(name)? {
            (ResolvedEvent::Perf(_, perf), counter) => (perf, counter),
            (ResolvedEvent::Clock(_), _) => {
                return Err(Failure::InvalidRequest(format!(
                    "cannot sample {name}: the `time` table has the time by line, and task-clock can be sampled"
                )));
            }
            _ => return self.add_counted_event(name, period.unwrap_or(100_003)),
        };
        // Primes, so that samples do not alias with a loop.
        let period = period.unwrap_or(match (perf.kind, perf.config[0]) {
            (SOFTWARE, 0 | 1) | (HARDWARE, 0 | 1 | 9) => 2_000_003,
            (SOFTWARE, _) => 7,
            _ => 100_003,
        });
        for counter in expand_per_pmu(counter, perf) {
            probe::probe_group([&counter])
                .map_err(|error| Failure::Unsupported(probe::explain_failure(&error, &counter)))?;
            self.plan.sampled.push((name.into(), Counter { period, ..counter }));
        }
        Ok(())
    }

    /// Adds a counter to a group, or else to a new one.
    fn add_counter(&mut self, counter: Counter, group: Option<u32>) -> Result<(), Failure> {
        let setup = &mut self.plan.setup;
        let group = group.unwrap_or(setup.count_groups() as u32);
        *setup
            .counters
            .get_mut(setup.count)
            .ok_or_else(|| Failure::Unsupported(format!("a thread has at most {MAX_COUNTERS} counters")))? =
            Counter { group, ..counter };
        setup.count += 1;
        Ok(())
    }

    /// A group is scheduled atomically, so a counter joins the first group that can still be scheduled with it.
    fn add_perf(&mut self, counter: Counter, perf: PerfEvent) -> Result<(), Failure> {
        let counters = expand_per_pmu(counter, perf);
        for counter in &counters {
            probe::probe_group([counter])
                .map_err(|error| Failure::Unsupported(probe::explain_failure(&error, counter)))?;
        }
        for counter in counters {
            let is_schedulable = |&group: &usize| {
                let members = self.plan.setup.get_group_members(group).map(|(_, member)| member);
                let is_compatible = |member: &Counter| {
                    member.source == Source::Perf && (member.perf.kind == SOFTWARE) == (perf.kind == SOFTWARE)
                };
                members.clone().all(is_compatible) && probe::probe_group(members.chain([&counter])).unwrap_or(false)
            };
            self.add_counter(
                counter,
                (0..self.plan.setup.count_groups()).find(is_schedulable).map(|group| group as u32),
            )?;
        }
        Ok(())
    }

    fn add_papi(&mut self, counter: Counter, name: &str, is_preset: bool) -> Result<(), Failure> {
        let create_unknown_error = |detail: &str| match is_preset {
            true => Failure::Unsupported(format!("no perf event is equivalent, and {detail}")),
            false => Failure::InvalidRequest(format!(
                "perf has no event {name}, and {detail}; the nearest name is {}",
                events::find_nearest_name(name)
            )),
        };
        let library = self.papi_library.get_or_init(papi::find_library).as_ref();
        let library = library.ok_or_else(|| {
            create_unknown_error(&format!("libpapi was not found (load its module, or set {})", papi::VARIABLE))
        })?;
        let strings = FixedCString::new(name.as_bytes()).zip(FixedCString::new(library.to_bytes()));
        let (papi_name, papi_library) =
            strings.ok_or_else(|| Failure::Unsupported("the path of libpapi is too long".to_owned()))?;
        let counter = Counter { source: Source::Papi, papi_name, ..counter };
        let papi_counters: Vec<_> = self
            .plan
            .setup
            .get_counters()
            .iter()
            .copied()
            .filter(|other| other.source == Source::Papi)
            .chain([counter])
            .collect();
        let (component, is_multiplexed) = match papi::probe_counters(library, &papi_counters) {
            ProbeResult::Supported { component, is_multiplexed } => (component, is_multiplexed),
            ProbeResult::Rejected(reason) => return Err(Failure::Unsupported(reason)),
            ProbeResult::Unknown => return Err(create_unknown_error("libpapi does not provide it on this machine")),
        };
        let known = self.components.iter().find(|known| known.0 == component).map(|known| known.1);
        let group = known.unwrap_or(self.plan.setup.count_groups() as u32);
        self.components.push((component, group));
        self.plan.setup.papi_library = papi_library;
        self.add_counter(counter, Some(group))?;
        let count = self.plan.setup.count;
        self.plan.setup.counters[..count]
            .iter_mut()
            .filter(|member| member.group == group)
            .for_each(|member| member.is_multiplexed = is_multiplexed);
        Ok(())
    }
}

/// Returns a counter for each PMU that has the event. A hybrid processor has one PMU for each core type.
fn expand_per_pmu(counter: Counter, perf: PerfEvent) -> Vec<Counter> {
    // These happen in the kernel, and would count as 0 without it.
    let is_kernel_event = perf.kind == SOFTWARE && [CONTEXT_SWITCHES, MIGRATIONS].contains(&perf.config[0]);
    let counter =
        Counter { perf, domain: counter.domain | if is_kernel_event { domain::KERNEL } else { 0 }, ..counter };
    // Uncore PMUs do not support domains, and reject an event that excludes any.
    let in_all_domains = Counter { domain: domain::USER | domain::KERNEL | domain::HYPERVISOR, ..counter };
    if perf.kind > RAW && probe::probe_group([&counter]).is_err() && probe::probe_group([&in_all_domains]).is_ok() {
        return vec![in_all_domains];
    }
    let pmus: Option<Vec<_>> =
        ["cpu_core", "cpu_atom"].iter().map(|pmu| pmu::read_pmu_type(pmu::PMU_DIRECTORY.as_ref(), pmu)).collect();
    let bind_to_pmu = |pmu: u32| match perf.kind {
        RAW => PerfEvent { kind: pmu, ..perf },
        _ => PerfEvent { config: [perf.config[0] | u64::from(pmu) << 32, 0, 0], ..perf },
    };
    let pmus = pmus.filter(|_| [HARDWARE, CACHE, RAW].contains(&perf.kind));
    pmus.map_or(vec![counter], |pmus| {
        pmus.into_iter().map(|pmu| Counter { perf: bind_to_pmu(pmu), ..counter }).collect()
    })
}

/// The software events and clocks that count on this machine, and the hardware events.
pub fn list_countable_events() -> [Vec<String>; 2] {
    let is_countable = |name: &String| {
        Plan::new(&Request { counted: vec![name.clone()], ..Request::default() })
            .is_ok_and(|plan| plan.diagnostics.is_empty())
    };
    let mut lists = [vec![events::TIME.to_owned(), "cpu-time".to_owned()], Vec::new()];
    for (mut names, event) in events::list_perf_events() {
        lists[usize::from(event.kind != SOFTWARE)].extend(Some(names.swap_remove(0)).filter(is_countable));
    }
    lists
}

/// Such as `GenuineIntel`.
fn read_cpu_vendor() -> String {
    let id = std::arch::x86_64::__cpuid(0);
    String::from_utf8_lossy([id.ebx, id.edx, id.ecx].map(u32::to_le_bytes).as_flattened()).into_owned()
}

pub fn find_papi_library() -> Option<String> {
    papi::find_library().map(|path| path.to_string_lossy().into_owned())
}
