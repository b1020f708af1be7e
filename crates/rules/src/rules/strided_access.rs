//! `strided-access`: a constant stride that leaves most of each cache line unused.

use stridescope_profile::{AccessStream, Figure, FunctionKind, LibraryFunction, Pattern, Resource, RuleDescription};

use crate::cache_lines::{CacheLineEvidence, CacheLineRule, get_constant_stride};
use crate::rule::Rule;
use crate::wording::describe_accesses;

/// A stride up to this size is assumed to be the size of a structure, and a larger one that of a matrix row.
const MAX_STRUCTURE_BYTES: u64 = 512;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "strided-access",
        resource: Resource::Cpu,
        figure: Some(Figure::AccessPattern),
        meaning: "A loop accesses memory with a constant stride that skips most of each cache line, so most of what \
                  is fetched is never used.",
        before: &["for (j = 0; j < n; j++)", "    for (i = 0; i < n; i++)", "        sum += a[i][j];"],
        after: &["for (i = 0; i < n; i++)", "    for (j = 0; j < n; j++)", "        sum += a[i][j];"],
    },
    evaluate: |context, _| CACHE_LINE_RULE.evaluate(context),
};

static CACHE_LINE_RULE: CacheLineRule = CacheLineRule {
    rule: &RULE,
    matches: |stream, _| is_strided(stream) && stream.via.as_ref().is_none_or(is_ordered_by_caller),
    is_latency_bound: false,
    describe_accesses: |evidence| {
        let accesses = describe_accesses(evidence.op, evidence.object);
        let stride_bytes = evidence.stride_bytes.unwrap_or(0);
        match evidence.pattern {
            Pattern::Unit => format!("Short runs of {accesses}, with an outer stride of {stride_bytes} B,"),
            _ => format!("Strided {accesses}, with a stride of {stride_bytes} B,"),
        }
    },
    format_advice,
};

/// Indices or pointers that happen to be sequential need no change. The rows of a `double **` do.
fn is_strided(stream: &AccessStream) -> bool {
    get_constant_stride(stream)
        .is_some_and(|stride| stream.is_indirect() != Some(true) || stride.unsigned_abs() > MAX_STRUCTURE_BYTES)
}

/// The user cannot reorder the loops of a library, such as the packing in a BLAS. But the caller sets the order of a
/// C++ template, and of a memory routine.
fn is_ordered_by_caller(function: &LibraryFunction) -> bool {
    matches!(function.kind, FunctionKind::Namespaced | FunctionKind::MemoryRoutine)
}

fn format_advice(evidence: &CacheLineEvidence) -> String {
    let object = evidence.object;
    let fields = Vec::from_iter(evidence.fields.iter().filter_map(|field| object.describe_field(field))).join(", ");
    let examples = if fields.is_empty() { fields } else { format!(", such as {fields},") };
    match evidence.stride_bytes.unwrap_or(0).unsigned_abs() {
        ..=MAX_STRUCTURE_BYTES => format!(
            "Move the fields that this loop uses{examples} out of {object}, into separate arrays: a structure of arrays (SoA) \
             instead of an array of structures (AoS). If the stride is a short row, swap the array's dimensions."
        ),
        _ => format!(
            "Interchange the loops so that the innermost runs along the contiguous index of {object}: the last in C \
             and C++, the first in Fortran. If another array needs this order, as in a transpose, tile the loops \
             (cache blocking)."
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{AddressSource, Pattern, Profile};

    use crate::cache_lines::tests::*;
    use crate::testing::*;

    fn build_strided_profile() -> Profile {
        let mut profile = build_base_profile(Pattern::Strided, AddressSource::Computed);
        profile.streams[0].stride_bytes = Some(4096);
        profile
    }

    fn set_stride(profile: &mut Profile, bytes: f64) {
        profile.streams[0].stride_bytes = Some(bytes as i64);
    }

    fn set_library_function(profile: &mut Profile, function: &str) {
        profile.streams[0].via = Some(function.into());
        profile.time[0].via = Some(function.into());
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let base = build_strided_profile();
        check_common_thresholds("strided-access", &base);
        check_line_use_threshold("strided-access", &base);
        let finding = json!({"rule": "strided-access", "line": 1, "advice": "Interchange the loops"});
        check_thresholds(
            &base,
            finding.clone(),
            &[
                ("footprint", 1_048_577.0, 1_048_576.0, &|profile, bytes| {
                    profile.streams[0].footprint_bytes = Some(bytes as u64)
                }),
                ("stride of loaded pointers", -513.0, -512.0, &|profile, bytes| {
                    profile.streams[0].address_source = Some(AddressSource::Index);
                    set_stride(profile, bytes);
                }),
            ],
        );
        let structure = json!([{"rule": "strided-access", "line": 1, "advice": "a structure of arrays"}]);
        check_transitions(&base, json!([finding]), structure, &[("stride", 513.0, 512.0, &set_stride)]);
    }

    #[test]
    fn reports_its_evidence() {
        let list_finding = |via: &str| json!([{"rule": "strided-access", "line": 1, "partial_evidence": {"via": via}}]);
        check_cases(
            &build_strided_profile(),
            &[
                (
                    "column",
                    &|_| {},
                    json!([{
                        "rule": "strided-access", "line": 1, "seconds": 4.375, "cause": "strided-access of x in main",
                        "message": "Strided loads from `x`, with a stride of 4096 B, use 8 B of each 64 B cache line",
                        "partial_evidence": {"pattern": "strided", "stride_bytes": 4096, "op": "load"},
                    }]),
                ),
                ("sequential", &|profile| profile.streams[0].pattern = Pattern::Unit, json!([])),
                (
                    "short inner loop",
                    &|profile| {
                        profile.streams[0].pattern = Pattern::Unit;
                        profile.streams[0].outer_stride_bytes = Some(800);
                    },
                    json!([{"rule": "strided-access", "line": 1, "message": "Short runs", "partial_evidence": {"stride_bytes": 800}}]),
                ),
                ("BLAS", &|profile| set_library_function(profile, "dgemm_itcopy"), json!([])),
                ("allocator of a BLAS", &|profile| set_library_function(profile, "blas_memory_alloc"), json!([])),
                ("libc", &|profile| set_library_function(profile, "__memmove_avx"), list_finding("__memmove_avx")),
                ("template", &|profile| set_library_function(profile, "std::copy"), list_finding("std::copy")),
            ],
        );
    }
}
