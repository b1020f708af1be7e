//! Loops with known access patterns, in three languages and at three levels of optimisation.

use serde_json::{Value, json};

use crate::support::{Mode, Report, Sandbox, Source, select_columns, sum_column};

const N: u64 = 1 << 19;
const SPARSE_ENTRIES: u64 = N / 9 * 9;

/// The line, op, object, pattern, whether indirect, stride, element size and number of elements.
type ExpectedAccess = (&'static str, &'static str, &'static str, &'static str, bool, Option<i64>, u64, u64);

const LOOPS: [ExpectedAccess; 19] = [
    ("forwards", "load", "in", "unit", false, Some(8), 8, N),
    ("forwards", "store", "out", "unit", false, Some(8), 8, N),
    ("backwards", "load", "identity", "unit", false, Some(-4), 4, N),
    ("backwards", "store", "integers", "unit", false, Some(-4), 4, N),
    ("field", "load", "particles", "strided", false, Some(64), 8, N / 2),
    ("column", "load", "matrix", "strided", false, Some(8192), 8, 1 << 20),
    ("gather", "load", "in", "irregular", true, None, 8, N),
    ("gather", "store", "out", "unit", false, Some(8), 8, N),
    ("scatter", "load", "in", "unit", false, Some(8), 8, N),
    ("scatter", "store", "out", "irregular", true, None, 8, N),
    ("scatter", "load", "shuffled", "unit", false, Some(4), 4, N),
    ("sorted", "load", "in", "unit", true, Some(8), 8, N),
    ("hash", "load", "table", "irregular", false, None, 8, N),
    ("list", "load", "nodes", "irregular", true, None, 8, N / 4),
    ("sparse", "load", "matrix", "unit", false, Some(8), 8, SPARSE_ENTRIES),
    ("sparse", "load", "shuffled", "unit", false, Some(4), 4, SPARSE_ENTRIES),
    ("sparse", "load", "in", "irregular", true, None, 8, SPARSE_ENTRIES),
    ("short_gather", "load", "in", "irregular", true, None, 8, N / 8 * 6),
    ("short_rows", "load", "in", "unit", false, Some(8), 8, N / 8 * 6),
];

/// Describes how the report differs from `expected_access`, if it does.
fn find_mismatch(report: &Report, source: &Source, object: &str, expected_access: ExpectedAccess) -> Option<String> {
    let (marker, op, _, pattern, indirect, stride, element, elements) = expected_access;
    let all = report.find_rows_at("access", source, marker);
    let columns = ["pattern", "indirect", "stride_bytes", "element_bytes", "bytes", "exact"];
    let rows = all.iter().filter(|row| row["op"] == op && row["object"] == object);
    let actual = select_columns(rows.copied(), &columns);
    let expected = json!([[pattern, indirect, stride, element, element * elements, true]]);
    (actual != expected).then(|| format!("@{marker} {op} {}: {actual}, not {expected}", expected_access.2))
}

fn check_loops(compiler: &str, file: &str, table: &str) {
    require_tools!(compiler.split(' ').next().unwrap());
    let sandbox = Sandbox::new();
    let source = Source::new(file);
    let mut mismatches = Vec::new();
    // Intel's tuning prefers narrower vectors than AMD's, which leaves other remainders.
    for level in
        ["-O0", "-O2", "-O3 -march=native -mprefer-vector-width=256", "-O3 -march=native -mprefer-vector-width=512"]
    {
        sandbox.compile_program(&format!("{compiler} -g {level}"), &source);
        let report = sandbox.profile_program(Mode::Exact, &["./program", "1"]);
        for expected_access in LOOPS {
            let object =
                if expected_access.2 == "table" { table.to_owned() } else { source.get_object_name(expected_access.2) };
            mismatches.extend(
                find_mismatch(&report, &source, &object, expected_access).map(|text| format!("{level} {text}")),
            );
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn gcc_loops_have_their_patterns() {
    check_loops("gcc", "patterns/loops.c", "table");
}

#[test]
fn clang_loops_have_their_patterns() {
    check_loops("clang-19 -no-pie -fno-pie", "patterns/loops.c", "table");
}

#[test]
fn gcc_cpp_loops_have_their_patterns() {
    check_loops("g++", "patterns/loops.cpp", "mesh::table");
}

#[test]
fn clang_cpp_loops_have_their_patterns() {
    check_loops("clang++-19", "patterns/loops.cpp", "mesh::table");
}

#[test]
fn fortran_loops_have_their_patterns() {
    check_loops("gfortran", "patterns/loops.f90", "kernels::table");
}

#[test]
fn sampling_finds_the_same_patterns_and_marks_its_counts_as_estimates() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("patterns/loops.c");
    sandbox.compile_program("gcc -g -O3 -march=native", &source);
    let mut ratios = Vec::new();
    for (marker, op, object, pattern, indirect, stride, element, elements) in LOOPS {
        // Each runs for some tens of timer samples.
        let rounds = if pattern == "unit" && !["sparse", "scatter"].contains(&marker) { 2000 } else { 300 };
        let report = sandbox.profile_program(Mode::Sampled, &["./program", &rounds.to_string(), marker]);
        let object = if object == "table" { object.to_owned() } else { source.get_object_name(object) };
        let rows = report.find_rows_at("access", &source, marker);
        let row = rows.iter().find(|row| row["op"] == op && row["object"] == object);
        let row = row.unwrap_or_else(|| panic!("@{marker} {object}: {rows:#?}"));
        let actual = json!([row["pattern"], row["indirect"], row["stride_bytes"], row["exact"]]);
        assert_eq!(actual, json!([pattern, indirect, stride, false]), "@{marker}");
        let ratio = sum_column([*row], "bytes") / (rounds * elements * element) as f64;
        // On a loaded machine, loops that wait for memory are underestimated by up to a factor of 4.
        assert!((0.18..3.0).contains(&ratio), "@{marker}: {ratio}");
        ratios.push(ratio);
    }
    ratios.sort_by(f64::total_cmp);
    assert!((0.45..1.6).contains(&ratios[ratios.len() / 2]), "the median is biased: {ratios:?}");
}

#[test]
fn a_stencils_index_array_is_a_gather_at_every_level() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = sandbox.write_file(
        "stencil.c",
        "enum { SIDE = 40, N = SIDE * SIDE * SIDE }; double x[2 * N], y[N]; int columns[N][27]; volatile int length = 27;
         int main(void) {
           for (int i = 0; i < N; i++) for (int k = 0; k < 27; k++) columns[i][k] = i + k % 3 + k / 3 % 3 * SIDE + k / 9 * SIDE * SIDE;
           for (int i = 0, n = length; i < N; i++) { double sum = 0; for (int k = 0; k < n; k++)
             sum += x[columns[i][k]]; /* @stencil */
             y[i] = sum; }
         }",
    );
    for level in ["-O0", "-O3", "-O3 -march=native -ffast-math"] {
        sandbox.compile_program(&format!("gcc -g {level}"), &source);
        let report = sandbox.profile_program(Mode::Exact, &["./program"]);
        let expected_access = ("stencil", "load", "x", "irregular", true, None, 8, 40 * 40 * 40 * 27);
        assert_eq!(find_mismatch(&report, &source, "x", expected_access), None, "{level}");
    }
}

fn check_vectors(flags: &str, expected_accesses: &[ExpectedAccess]) {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("patterns/vectors.c");
    sandbox.compile_program(&format!("gcc -g -O1 {flags}"), &source);
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    let mismatches: Vec<_> = expected_accesses
        .iter()
        .filter_map(|&expected_access| find_mismatch(&report, &source, expected_access.2, expected_access))
        .collect();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    assert_eq!(report.find_rows_at("access", &source, "no_repeat"), [] as [&Value; 0]);
}

#[test]
fn avx2_masks_gathers_and_repeats_count_only_what_they_touch() {
    require_cpu_feature!("avx2");
    check_vectors(
        "-mavx2",
        &[
            ("masked_load", "load", "in", "unit", false, Some(8), 8, 3 << 14),
            ("masked_store", "store", "out", "unit", false, Some(8), 8, 3 << 14),
            ("gather", "load", "in", "irregular", true, None, 8, 3 << 14),
            ("repeat", "load", "in", "unit", false, Some(8), 8, 1 << 16),
            ("repeat", "store", "out", "unit", false, Some(8), 8, 1 << 16),
        ],
    );
}

#[test]
fn avx512_masks_and_scatters_count_only_what_they_touch() {
    require_cpu_feature!("avx512f");
    check_vectors(
        "-mavx512f",
        &[
            ("wide_masked_load", "load", "in", "unit", false, Some(8), 8, 5 << 13),
            ("compress", "store", "out", "unit", false, Some(8), 8, 5 << 13),
            ("scatter", "store", "out", "irregular", true, None, 8, 5 << 13),
        ],
    );
}

fn check_threads(compiler: &str) {
    require_tools!(compiler);
    let sandbox = Sandbox::new();
    let source = Source::new("patterns/threads.c");
    sandbox.compile_program(&format!("{compiler} -g -O2 -fopenmp"), &source);
    sandbox.profile_program(Mode::Exact, &["./program", "3"]);
    let report = sandbox.read_report(&["--by", "thread"]);
    let sum_bytes = |marker, thread: u32| {
        let rows = report.find_rows_at("access", &source, marker).into_iter();
        sum_column(
            rows.filter(|row| {
                row["op"] == "load" && row["object"] == source.get_object_name("in") && row["thread"] == thread
            }),
            "bytes",
        )
    };
    assert_eq!([sum_bytes("gather", 0), sum_bytes("gather", 1)], [f64::from(3 << 22); 2]);
    // `memcpy` is attributed to its call. It may read the ends twice.
    let rows = report.find_rows_at("access", &source, "copy").into_iter();
    let copied =
        sum_column(rows.filter(|row| row["op"] == "load" && row["object"] == source.get_object_name("out")), "bytes");
    assert!((1.0..1.001).contains(&(copied / f64::from(3 << 23))), "{copied}");
}

#[test]
fn libgomp_threads_have_separate_rows() {
    check_threads("gcc");
}

#[test]
fn libomp_threads_have_separate_rows() {
    check_threads("clang-19");
}
