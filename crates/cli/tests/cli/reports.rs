//! All formats agree, need no binary, and escape users' text.

use serde_json::Value;

use crate::support::{Mode, PROFILE, STRIDESCOPE, Sandbox, Source, sum_column};

fn profile_loops() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run_shell(&format!("cp '{}' .; gcc -g -O2 loops.c -o program", Source::new("patterns/loops.c").path()));
    sandbox.profile_program(Mode::Exact, &["./program", "2"]);
    sandbox.run_shell("rm loops.c program");
    sandbox
}

/// Converts a cell to a form that is the same in every format.
fn normalize_cell(text: &str) -> String {
    match (text, text.parse::<f64>()) {
        ("true", _) => normalize_cell("1"),
        ("false", _) => normalize_cell("0"),
        (_, Ok(number)) => format!("{number:.6}"),
        _ => text.to_owned(),
    }
}

fn sort_rows(mut rows: Vec<Vec<String>>) -> Vec<Vec<String>> {
    rows.sort();
    rows
}

#[test]
fn json_csv_and_the_sql_views_hold_the_same_rows() {
    require_tools!("gcc");
    assert_formats_agree(&profile_loops(), &["time", "access", "findings", "notes"]);
}

pub fn assert_formats_agree(sandbox: &Sandbox, tables: &[&str]) {
    let report = sandbox.read_report(&[]);
    let database = rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap();
    for &table in tables {
        let format_cell = |value: &Value| {
            if value.is_null() { String::new() } else { normalize_cell(value.as_str().unwrap_or(&value.to_string())) }
        };
        let json = sort_rows(
            report
                .get_table(table)
                .iter()
                .map(|row| row.as_object().unwrap().values().map(format_cell).collect())
                .collect(),
        );
        let columns: Vec<_> = report.get_table(table)[0].as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(columns[..4], ["file", "line", "function", "module"]);

        let text =
            sandbox.run_stridescope(&["report", "--format", "csv", "--table", table, PROFILE]).assert_success().stdout;
        let mut reader = csv::Reader::from_reader(text.as_bytes());
        assert!(reader.headers().unwrap().iter().eq(columns.iter().copied()));
        assert_eq!(
            sort_rows(reader.records().map(|row| row.unwrap().iter().map(normalize_cell).collect()).collect()),
            json
        );

        let mut query = database.prepare(&format!("SELECT * FROM {table}")).unwrap();
        assert_eq!(query.column_names().collect::<Vec<_>>(), columns);
        let format_cell = |row: &rusqlite::Row, column| match row.get_unwrap(column) {
            rusqlite::types::Value::Integer(number) => normalize_cell(&number.to_string()),
            rusqlite::types::Value::Real(number) => normalize_cell(&number.to_string()),
            rusqlite::types::Value::Text(text) => normalize_cell(&text),
            _ => String::new(),
        };
        let rows =
            query.query_map([], |row| Ok((0..columns.len()).map(|column| format_cell(row, column)).collect())).unwrap();
        assert_eq!(sort_rows(rows.map(Result::unwrap).collect()), json);
    }
}

#[test]
fn splitting_and_merging_profiles_keep_the_totals() {
    require_tools!("gcc");
    let sandbox = profile_loops();
    let complete = sandbox.read_report(&[]);
    let split = sandbox.read_report(&["--by", "process,thread,region,pc"]);
    assert!(split.get_table("access").len() > complete.get_table("access").len());
    assert!(
        split
            .get_table("access")
            .iter()
            .all(|row| row["process"].is_u64() && row["thread"] == 0 && row["region"].is_null())
    );
    assert_eq!(sum_column(split.get_table("access"), "bytes"), sum_column(complete.get_table("access"), "bytes"));
    sandbox.run_shell(&format!("mkdir more; cp {PROFILE} more/a.stridescope; cp {PROFILE} more/b.stridescope"));
    assert_eq!(
        sum_column(sandbox.read_report(&["more"]).get_table("access"), "bytes"),
        3.0 * sum_column(complete.get_table("access"), "bytes")
    );
}

#[test]
fn the_summary_shows_deleted_source_and_survives_a_closed_pipe() {
    require_tools!("gcc");
    let sandbox = profile_loops();
    let summary = sandbox.run_stridescope(&["report", PROFILE]).assert_success().stdout;
    assert!(summary.lines().any(|line| line.contains(" | ") && line.contains("/* @")), "{summary}");
    for format in ["text", "json", "csv"] {
        let script = format!("'{STRIDESCOPE}' report --format {format} --table access --by pc {PROFILE} | head -c1");
        assert_eq!(sandbox.run_command(&["bash", "-o", "pipefail", "-c", &script]).assert_success().stderr, "");
    }
}

#[test]
fn histograms_and_footprints_are_kept() {
    require_tools!("gcc");
    let sandbox = profile_loops();
    let database = rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap();
    let query_integer = |query: &str| database.query_row(query, [], |row| row.get::<_, i64>(0)).unwrap();
    assert_eq!(query_integer("SELECT min_bytes FROM strides WHERE function = 'sum_column' ORDER BY count DESC"), 8192);
    for (function, bytes) in [("gather_elements", 4 << 20), ("sum_field", 16 << 20), ("sum_hashed", 4 << 20)] {
        let footprint = query_integer(&format!(
            "SELECT max(footprint_bytes) FROM walk_detail WHERE function = '{function}' AND pattern <> 'unit'"
        ));
        assert!((bytes / 2..=bytes + 64).contains(&footprint), "{function}: {footprint}");
    }
}

#[test]
fn spatter_patterns_are_the_loops_own_indices() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = sandbox.write_file(
        "squares.c",
        "enum { N = 1 << 20 }; double in[N], out[N]; int squares[N];
         int main(void) {
           for (long i = 0; i < N; i++) squares[i] = i * i % 1000003;
           for (long i = 0; i < N; i++) out[i] = in[squares[i]];
           for (long i = 0; i < N; i += 16) in[i] = i;
         }",
    );
    sandbox.compile_program("gcc -g -O1", &source);
    sandbox.profile_program(Mode::Exact, &["./program"]);
    sandbox.run_stridescope(&["report", "--format", "spatter", "-o", "patterns.json", PROFILE]).assert_success();
    let patterns: Vec<Value> = serde_json::from_str(&sandbox.read_file("patterns.json")).unwrap();
    let get_indices = |entry: &Value| {
        entry["pattern"].as_array().unwrap().iter().map(|index| index.as_i64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!([&patterns[0]["kernel"], &patterns[1]["kernel"]], ["Gather", "Scatter"]);
    // The second difference of the squares is 2.
    let gather = get_indices(&patterns[0]);
    assert!(
        gather.len() > 1000
            && gather.windows(3).all(|window| (window[0] - 2 * window[1] + window[2]).rem_euclid(1_000_003) == 2)
    );
    assert_eq!(
        (get_indices(&patterns[1]), &patterns[1]["delta"]),
        ((0..8).map(|index| 16 * index).collect(), &128.into())
    );
}

#[test]
fn special_characters_in_names_are_escaped() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = sandbox.write_file(
        "special_characters.c",
        "#line 1 \"=cmd|'\\\",\\033[2J\\n.c\"
         volatile long a[1 << 20]; int main(void) { for (int i = 0; i < 1 << 20; i += 16) a[i] = i; }",
    );
    sandbox.compile_program(
        &format!("gcc -g -O1 -fdebug-prefix-map={}=", sandbox.resolve_path("").to_str().unwrap().trim_end_matches('/')),
        &source,
    );
    let summary = sandbox.record_profile(Mode::Exact, &["./program", "\x1b]0;title\x07"]).assert_success().stderr;
    let render_report =
        |options: &[&str]| sandbox.run_stridescope(&[&["report", PROFILE], options].concat()).assert_success().stdout;
    let csv = render_report(&["--format", "csv"]);
    for text in [&summary, &render_report(&["--table", "access"]), &csv] {
        assert!(text.contains("=cmd|") && !text.contains(['\x1b', '\x07']), "{text}");
    }
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    assert!(reader.records().all(|row| row.unwrap().iter().all(|field| !field.starts_with('='))));
    assert!(sandbox.read_report(&[]).get_table("access").iter().any(|row| row["file"] == "=cmd|'\",\x1b[2J\n.c"));
}
