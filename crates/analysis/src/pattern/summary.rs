//! Aggregates the detector's stream states into access streams: one for each source line, op, object and pattern.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::{AccessStream, AddressSource, DataObject, InstructionCount, Name, Op, Pattern};

use super::arrays::split_into_arrays;
use super::classify::{Access, Class, classify_accesses};
use super::footprint::estimate_footprint_bytes;
use super::line_use::LineUse;
use super::stream_state::{History, StreamState};
use super::stride_histogram;
use crate::{CodeFacts, DataName, Detector, Member, ObjectId, Position};

/// A class with a smaller fraction of a source line's bytes is the main loop's prologue or remainder.
const REMAINDER_FRACTION: f64 = 0.3;

/// Below this fraction, even a class with low cache line use is merged into the main loop.
const NEGLIGIBLE_FRACTION: f64 = 0.02;

/// Accesses within this many strides of the source line's previous access continue its strided loop.
const MAX_CONTINUATION_STRIDES: f64 = 16.0;

/// An access stream whose location, execution context, object and exactness the caller must set.
pub struct Summary {
    /// One of its sites.
    pub site: u32,
    pub object: ObjectId,
    /// The variable within `object`, if it has several.
    pub variable: Option<DataObject>,
    /// False if its instructions have too few executions to show a pattern.
    pub is_classified: bool,
    /// Whether some of its accesses are attributed to `object` by inference.
    pub is_inferred: bool,
    pub stream: AccessStream,
}

/// The source line, op and object; the index of the stream state; and the member of its stream.
type Site<'a> = ((u32, Op, ObjectId), u32, &'a Member);

/// By the index of the stream state, and the site.
type Fields = FxHashMap<(u32, u32), Name>;

impl Detector {
    /// Emits all streams so far. `facts` describes a site.
    pub fn emit_summaries(&self, facts: &dyn Fn(u32) -> CodeFacts, on_summary: &mut dyn FnMut(Summary)) {
        self.emit_named_summaries(facts, &|_, _, _| DataName::default(), &|_| 0, on_summary);
    }

    /// Also splits each object by the variables, and each stream's counts by the fields, that `find_name` gives.
    /// The sites of one stream have the same result of `get_loop`.
    pub fn emit_named_summaries(
        &self,
        facts: &dyn Fn(u32) -> CodeFacts,
        find_name: &dyn Fn(&Member, ObjectId, &[Position]) -> DataName,
        get_loop: &dyn Fn(u32) -> u32,
        on_summary: &mut dyn FnMut(Summary),
    ) {
        let element_sizes = self.infer_element_sizes(facts);
        let structure_copies = self.find_structure_copies(facts);
        let mut fields = Fields::default();
        let mut sites = Vec::new();
        for site @ ((.., object), state_index, member) in self.list_sites() {
            let name = find_name(member, object, &self.states[state_index as usize].evidence.positions);
            fields.extend(name.field.map(|field| ((state_index, member.site), field)));
            sites.push((name.variable, site));
        }
        sites.sort_by(|a, b| (a.1.0, &a.0).cmp(&(b.1.0, &b.0)));
        for named_group in sites.chunk_by(|a, b| a.1.0 == b.1.0 && a.0 == b.0) {
            let site_group = &Vec::from_iter(named_group.iter().map(|&(_, site)| site))[..];
            let (_, _, object) = site_group[0].0;
            let histories = self.collect_histories(site_group);
            let accesses = self.create_accesses(site_group, &histories, facts, |member, facts| match structure_copies
                .contains(&member.site)
            {
                true => member.bytes,
                false => infer_element_bytes(member, facts, element_sizes.get(&object).copied()),
            });
            let is_unnamed = object == ObjectId::UNKNOWN && named_group[0].0.is_none();
            for array in if is_unnamed { split_into_arrays(accesses) } else { vec![accesses] } {
                let (groups, is_classified) = group_by_class(&array);
                let split_by_loop = |(class, mut accesses): (Class, Vec<_>)| {
                    let get_key = |access: &&Access| get_loop(access.member.site);
                    accesses.sort_by_key(get_key);
                    Vec::from_iter(
                        accesses.chunk_by(|a, b| get_key(a) == get_key(b)).map(|part| (class, part.to_vec())),
                    )
                };
                for (class, accesses) in groups.into_iter().flat_map(split_by_loop) {
                    on_summary(Summary {
                        site: accesses[0].member.site,
                        object,
                        variable: named_group[0].0.clone(),
                        is_classified,
                        is_inferred: accesses.iter().any(|access| access.state.object != object),
                        stream: self.build_stream(class, &accesses, &fields),
                    });
                }
            }
        }
    }

    /// The sites of the vector moves that copy one structure each, and so have one element. They are on a source
    /// line that moves data without computing on it, to or from addresses that are not adjacent.
    pub fn find_structure_copies(&self, facts: &dyn Fn(u32) -> CodeFacts) -> FxHashSet<u32> {
        let is_untyped = |(.., member): &Site| facts(member.site).element_bytes.is_none();
        // A store can have the type of earlier code that computed its data.
        let is_copy = |site @ (.., member): &Site| {
            member.bytes > 8
                && facts(member.site).nominal_element_bytes.is_some()
                && (member.op == Op::Store || is_untyped(site))
        };
        let is_scattered = |site_group: &[Site]| {
            let histories = self.collect_histories(site_group);
            let accesses = self.create_accesses(site_group, &histories, facts, |member, _| member.bytes);
            let (groups, is_classified) = group_by_class(&accesses);
            is_classified && groups.keys().all(|class| matches!(class.pattern, Pattern::Strided | Pattern::Irregular))
        };
        let sites = self.list_sites();
        let lines = sites.chunk_by(|a, b| a.0.0 == b.0.0).filter(|line| {
            line.iter().any(|site| is_copy(site) && is_untyped(site))
                && line
                    .chunk_by(|a, b| a.0 == b.0)
                    .any(|site_group| site_group.iter().all(is_copy) && is_scattered(site_group))
        });
        lines.flatten().filter(|site| is_copy(site)).map(|(.., member)| member.site).collect()
    }

    /// Sorted by source line, op and object.
    fn list_sites(&self) -> Vec<Site<'_>> {
        let mut sites = Vec::new();
        for (index, state) in (0..).zip(&self.states).filter(|(_, state)| state.executions > 0) {
            let members = self.streams[state.stream as usize].members.iter();
            sites.extend(members.map(|member| ((member.line, member.op, state.get_named_object()), index, member)));
        }
        sites.sort_unstable_by_key(|&(key, state, member)| (key, state, member.site));
        sites
    }

    fn collect_histories(&self, sites: &[Site]) -> FxHashMap<u32, Box<History>> {
        let states = sites.chunk_by(|a, b| a.1 == b.1).map(|members| members[0].1);
        states.map(|state| (state, self.states[state as usize].build_history())).collect()
    }

    fn create_accesses<'a>(
        &'a self,
        sites: &[Site],
        histories: &'a FxHashMap<u32, Box<History>>,
        facts: &dyn Fn(u32) -> CodeFacts,
        get_element_bytes: impl Fn(&Member, &CodeFacts) -> u16,
    ) -> Vec<Access<'a>> {
        let create_access = |&(_, state_index, &member): &Site| {
            let facts = facts(member.site);
            let element_bytes = get_element_bytes(&member, &facts);
            let state = &self.states[state_index as usize];
            Access { member, facts, state_index, state, history: &histories[&state_index], element_bytes }
        };
        sites.iter().map(create_access).collect()
    }

    /// For each object, the element size that most of its typed accesses have.
    fn infer_element_sizes(&self, facts: &dyn Fn(u32) -> CodeFacts) -> FxHashMap<ObjectId, u16> {
        let mut votes = BTreeMap::<_, u64>::new();
        for state in self.states.iter().filter(|state| state.get_named_object() > ObjectId::STACK) {
            for member in &self.streams[state.stream as usize].members {
                if let Some(bytes) = facts(member.site).element_bytes {
                    *votes.entry((state.get_named_object(), bytes)).or_default() += state.executions;
                }
            }
        }
        let mut votes: Vec<_> = votes.into_iter().collect();
        votes.sort_by_key(|&(_, count)| count);
        votes.into_iter().map(|(object_and_size, _)| object_and_size).collect()
    }

    fn build_stream(&self, class: Class, accesses: &[&Access], fields: &Fields) -> AccessStream {
        let op = accesses[0].member.op;
        let mut stream = AccessStream {
            address_source: class.address_source,
            stride_bytes: class.stride_bytes,
            outer_stride_bytes: class.outer_stride_bytes,
            is_ordered: class.is_ordered,
            recorded: accesses.iter().map(|access| access.state.executions).sum(),
            instructions: build_instruction_counts(accesses, fields),
            ..AccessStream::new(op, class.pattern, class.element_bytes.into())
        };
        if class.pattern == Pattern::Uniform {
            return stream;
        }
        // A stream's measurements cover all its members, so they are divided equally among them.
        let members = |state: &StreamState| self.streams[state.stream as usize].members.len() as f64;
        let mut line_use = LineUse::default();
        let mut fetched_lines = 0.0;
        for Access { state, .. } in accesses.iter().filter(|access| access.state.line_use.executions > 0) {
            line_use.merge(&state.line_use);
            let per_execution = state.line_use.fetched_lines as f64 / state.line_use.executions as f64;
            fetched_lines += per_execution * state.weighted_executions / members(state);
        }
        stream.line_use = line_use.get_used_fraction();
        stream.fetched_lines = stream.line_use.map(|_| fetched_lines);
        stream.span_bytes = stream.line_use.map(|_| (line_use.span_sum / line_use.executions as f64) as u64);
        stream.footprint_bytes = Some(estimate_footprint_bytes(class, accesses));
        stream.strides = stride_histogram::build_bins(accesses.iter().map(|access| &access.history.strides));
        if class.pattern == Pattern::Irregular {
            stream.indices = self.compute_indices(op, accesses, class.element_bytes);
        }
        stream
    }

    fn compute_indices(&self, op: Op, accesses: &[&Access], element_bytes: u16) -> Vec<u64> {
        let busiest = accesses.iter().max_by_key(|access| access.state.executions);
        let Some(pattern) =
            busiest.and_then(|access| self.patterns.get(&(access.member.line, op, access.state.object)))
        else {
            return Vec::new();
        };
        let states: FxHashSet<_> = accesses.iter().map(|access| access.state_index).collect();
        let addresses = || pattern.iter().filter(|(state, _)| states.contains(state)).map(|&(_, address)| address);
        let lowest = addresses().min().unwrap_or_default();
        addresses().map(|address| (address - lowest) / u64::from(element_bytes)).collect()
    }
}

impl Access<'_> {
    fn get_weighted_bytes(&self) -> f64 {
        self.state.weighted_executions * f64::from(self.member.bytes) - self.state.masked_off_bytes
    }
}

/// An untyped vector move gets the element size of the object's other accesses.
fn infer_element_bytes(member: &Member, facts: &CodeFacts, object_element_bytes: Option<u16>) -> u16 {
    let object_element_bytes = object_element_bytes
        .filter(|&bytes| facts.nominal_element_bytes.is_some() && member.bytes.is_multiple_of(bytes));
    facts.element_bytes.or(object_element_bytes).or(facts.nominal_element_bytes).unwrap_or(member.bytes).max(1)
}

/// Classifies a source line's accesses to one object, and merges peeled and remainder iterations into their loop. Also
/// returns whether any access could be classified.
fn group_by_class<'a>(accesses: &'a [Access<'a>]) -> (BTreeMap<Class, Vec<&'a Access<'a>>>, bool) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let mut unclassified = Vec::new();
    for (access, class) in accesses.iter().zip(classify_accesses(accesses)) {
        class.map_or(&mut unclassified, |class| groups.entry(class).or_default()).push(access);
    }
    let bytes = |group: &[&Access]| group.iter().map(|access| access.get_weighted_bytes()).sum::<f64>();
    let total: f64 = accesses.iter().map(Access::get_weighted_bytes).sum();
    // An unrolled copy of a gather accesses the same offset in each row, which can look regular.
    let is_gather =
        |class: &Class| (class.pattern, class.address_source) == (Pattern::Irregular, Some(AddressSource::Index));
    let rank = |(class, group): &(&Class, &Vec<_>)| {
        bytes(group) + if is_gather(class) && bytes(group) >= REMAINDER_FRACTION * total { total } else { 0.0 }
    };
    let Some((&main_class, _)) = groups.iter().max_by(|a, b| rank(a).total_cmp(&rank(b))) else {
        let has_moved = unclassified.iter().any(|access| access.history.highest - access.history.lowest > 0);
        let class = Class::new_uniform(unclassified[0]);
        let class = if has_moved { Class { pattern: Pattern::Irregular, stride_bytes: None, ..class } } else { class };
        return (BTreeMap::from([(class, unclassified)]), false);
    };
    groups.retain(|class, group| {
        let is_wasteful = class.pattern != Pattern::Uniform
            && group
                .iter()
                .any(|access| access.state.line_use.get_used_fraction().is_some_and(|fraction| fraction < 0.5));
        let is_similar = (class.pattern, class.stride_bytes) == (main_class.pattern, main_class.stride_bytes)
            && (class.address_source == main_class.address_source || class.address_source.is_none());
        let is_similar = is_similar || is_gather(&main_class) && class.address_source == main_class.address_source;
        let is_similar = is_similar || continues_stride(class, group, &main_class);
        let limit = if is_wasteful && main_class.pattern != Pattern::Irregular {
            NEGLIGIBLE_FRACTION
        } else {
            REMAINDER_FRACTION
        };
        let is_retained = *class == main_class || !is_similar && bytes(group) >= limit * total;
        if !is_retained {
            unclassified.append(group);
        }
        is_retained
    });
    groups.entry(main_class).or_default().append(&mut unclassified);
    (groups, true)
}

/// Whether `group` is the prologue or remainder of a blocked loop with the stride of `main_class`. Such an instruction
/// runs once for each block, so its own strides look irregular, but in program order its addresses continue the loop's.
fn continues_stride(class: &Class, group: &[&Access], main_class: &Class) -> bool {
    let mut totals = LineUse::default();
    group.iter().for_each(|access| totals.merge(&access.state.line_use));
    let max_distance = MAX_CONTINUATION_STRIDES * main_class.stride_bytes.unwrap_or(0).unsigned_abs() as f64;
    main_class.pattern == Pattern::Strided
        && matches!(class.pattern, Pattern::Irregular | Pattern::Strided)
        && totals.get_typical_distance().is_some_and(|distance| distance <= max_distance)
}

fn build_instruction_counts(accesses: &[&Access], fields: &Fields) -> Vec<InstructionCount> {
    let mut sums = BTreeMap::<_, (f64, f64)>::new();
    for access in accesses {
        let field = fields.get(&(access.state_index, access.member.site)).cloned();
        let sum = sums.entry((access.facts.pc, field)).or_default();
        *sum = (sum.0 + access.state.weighted_executions, sum.1 + access.get_weighted_bytes());
    }
    let count = |((pc, field), (accesses, bytes)): (_, (f64, f64))| InstructionCount {
        pc,
        field,
        accesses: accesses.round() as u64,
        bytes: bytes.round() as u64,
    };
    sums.into_iter().map(count).collect()
}
