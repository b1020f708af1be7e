//! Jobs of several ranks, under real launchers and under Slurm's variables.

use serde_json::{Value, json};

use crate::support::{CommandOutput, PROFILE, Report, STRIDESCOPE, Sandbox, Source, select_columns, sum_column};
use crate::synthetic;

const OPEN_MPI: [&str; 2] =
    ["mpicc.openmpi", "mpirun.openmpi --allow-run-as-root --oversubscribe --mca btl self,vader --mca pml ob1"];
const MPICH: [&str; 2] = ["mpicc.mpich", "mpirun.mpich"];

fn read_json_report(sandbox: &Sandbox, arguments: &[&str]) -> Report {
    Report(
        serde_json::from_str(&sandbox.run_stridescope(&[&["report", "--format", "json"], arguments].concat()).stdout)
            .unwrap(),
    )
}

fn list_ranks(report: &Report) -> Value {
    report.get_table("runs").iter().map(|run| run["rank"].clone()).collect()
}

/// Starts some of a step's tasks, as `srun` would.
fn run_slurm_step(sandbox: &Sandbox, step: u32, size: u32, tasks: &str, arguments: &str) -> CommandOutput {
    let variables = format!("SLURM_JOB_ID=77 SLURM_STEP_ID={step} SLURM_STEP_NUM_TASKS={size} SLURM_PROCID=$task");
    let script = format!(
        "for task in {tasks}; do {variables} {STRIDESCOPE} {arguments} & all=\"$all $!\"; done; for pid in $all; do wait $pid; done"
    );
    sandbox.run_command(&["sh", "-ec", &script])
}

fn check_launcher([compiler, launcher]: [&str; 2]) {
    require_tools!(compiler, launcher.split(' ').next().unwrap());
    let sandbox = Sandbox::new();
    let source = Source::new("mpi/uneven.c");
    sandbox.compile_program(&format!("{compiler} -g -O1"), &source);
    let launch_job =
        |arguments: &str| sandbox.run_command(&["sh", "-c", &format!("{launcher} {arguments}")]).assert_success();
    let command_output = launch_job(&format!("-n 4 {STRIDESCOPE} run -o job -- ./program 2"));
    assert_eq!(command_output.stdout, "4 ranks, sum 6\n");
    assert_eq!(
        command_output.stderr.lines().filter(|line| line.contains("stridescope")).count(),
        1,
        "{}",
        command_output.stderr
    );

    let report = read_json_report(&sandbox, &["job", "--by", "process"]);
    let sweeps = report.find_rows_at("time", &Source::new("hazards/work.h"), "sweep");
    assert_eq!((list_ranks(&report), sweeps.len(), &sweeps[0]["process"]), (json!([0, 1, 2, 3]), 4, &json!(2)));
    let work = report.get_table("spread").iter().find(|row| row["metric"] == "work").unwrap();
    assert!(work["max_rank"] == 2 && sum_column([work], "max") > 0.6 && sum_column([work], "min") < 0.4, "{work}");
    assert!(
        report
            .find_rows_at("spread", &source, "local")
            .iter()
            .any(|row| row["metric"] == "time in MPI" && row["max_rank"] != 2)
    );
    assert_eq!(
        select_columns(report.get_table("findings"), &["rule", "function"]),
        json!([["imbalance", "sweep_cells"]])
    );
    let text = sandbox.run_stridescope(&["report", "job"]).assert_success().stdout;
    assert!(text.contains("Far more work than the median: rank 2.") && text.contains("on rank"), "{text}");

    // A smaller job in the same directory, and one whose ranks have to agree on a directory.
    launch_job(&format!("-n 2 {STRIDESCOPE} run -o job -- ./program 9"));
    let report = read_json_report(&sandbox, &["job"]);
    assert!(
        list_ranks(&report) == json!([0, 1])
            && report.has_note("Skipped 4 profiles")
            && report.get_table("findings").is_empty()
    );
    launch_job(&format!("-n 3 sh -c '{STRIDESCOPE} run --ranks 1-5 -- ./program 9; true'"));
    let report = read_json_report(&sandbox, &[sandbox.run_shell("ls -d program.*.stridescope").trim()]);
    assert!(list_ranks(&report) == json!([1, 2]) && !report.has_diagnostic("missing-ranks"));
    let tau = sandbox.run_shell(&format!(
        "{STRIDESCOPE} report --format tau -o tau program.*.stridescope; find tau -name 'profile.*.0'"
    ));
    assert!(tau.contains("profile.2.0.0") && !tau.contains("profile.0.0.0"), "{tau}");

    assert_eq!(
        sandbox.run_shell(&format!("{STRIDESCOPE} run -o {PROFILE} -- {launcher} -n 2 ./program 9")),
        "2 ranks, sum 1\n"
    );
    let report = sandbox.read_report(&["--by", "process"]);
    assert!(
        report.find_rows_at("time", &Source::new("hazards/work.h"), "sweep").len() == 2
            && report.has_note("on this node")
    );
}

#[test]
fn ranks_are_profiled_under_open_mpi() {
    check_launcher(OPEN_MPI);
}

#[test]
fn ranks_are_profiled_under_mpich() {
    check_launcher(MPICH);
}

#[test]
fn missing_corrupt_and_failed_ranks_are_named_and_the_others_are_reported() {
    let sandbox = Sandbox::new();
    run_slurm_step(&sandbox, 0, 6, "0 1 2 3 4 5", "run -o job true").assert_success();
    // The same id again, as with a script that runs twice.
    assert_eq!(
        run_slurm_step(&sandbox, 0, 6, "0 1 2 5", "run -o job sh -c 'exit $((SLURM_PROCID / 5))'").status.code(),
        Some(1)
    );
    let command_output = sandbox.run_stridescope(&["report", "job"]).assert_success();
    assert!(
        command_output.stderr.contains("no profile of ranks 3-4")
            && command_output.stdout.contains("Of rank 5: exit 1."),
        "{command_output:?}"
    );
    sandbox.run_shell("truncate -s 5000 job/rank-0-of-6.77-0.2.stridescope");
    let command_output = sandbox.run_stridescope(&["merge", "-o", PROFILE, "job"]);
    assert!(
        command_output.status.code() == Some(2)
            && command_output.stderr.contains("rank-0-of-6.77-0.2.stridescope is corrupt"),
        "{command_output:?}"
    );
    let report = sandbox.read_report(&[]);
    assert_eq!(list_ranks(&report), json!([1, 2, 5]));
    ["rank 0 could not be read", "ranks 3-4", "Skipped 6 profiles"].iter().for_each(|part| report.assert_note(part));
    assert!(
        sandbox.run_shell(&format!("{STRIDESCOPE} report job/rank-*.77-0.stridescope")).contains("6 ranks on 1 host")
    );
    sandbox.run_stridescope(&["merge", "-o", "job/all.stridescope", "job"]).assert_error(2, &["being merged"]);
}

#[test]
fn a_jobs_directory_counts_each_of_its_newest_ranks_once() {
    let sandbox = Sandbox::new();
    run_slurm_step(&sandbox, 0, 3, "0 1 2", "run --ranks 0 -o job true").assert_success();
    run_slurm_step(&sandbox, 0, 3, "0 1 2", "run -o job true").assert_success();
    sandbox.run_shell("ln -s job alias; cd job; mkfifo pipe.stridescope; cp rank-1-*0.stridescope 'rank-1-of-3.77-0 (copy).stridescope'");
    let report = read_json_report(&sandbox, &["job", "alias/"]);
    assert_eq!(list_ranks(&report), json!([0, 1, 2]));
    report.assert_note("not named as a rank's");
    sandbox.run_stridescope(&["merge", "-o", "rank-0.x.stridescope", "job"]).assert_error(2, &["taken for one rank"]);
    sandbox.run_stridescope(&["merge", "-o", PROFILE, "job"]).assert_success();
    read_json_report(&sandbox, &["job", PROFILE]).assert_note("count several times");
    sandbox.run_shell("touch -d tomorrow job/rank-0-of-1.78.stridescope");
    sandbox.run_stridescope(&["report", "job"]).assert_error(2, &["rank-0-of-1.78"]);
}

#[test]
fn a_rank_whose_directory_is_removed_saves_to_tmpdir() {
    let sandbox = Sandbox::new();
    let variables = "TMPDIR=$PWD SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1";
    let messages = sandbox.run_shell(&format!("{variables} {STRIDESCOPE} run -o job rm -r job 2>&1"));
    let rescued = sandbox.run_shell("ls rescued-*");
    assert!(messages.contains(rescued.trim()), "{messages}");
    assert_eq!(list_ranks(&read_json_report(&sandbox, &[rescued.trim()])), json!([1]));
}

#[test]
fn a_batch_script_is_no_rank_and_invalid_requests_are_rejected() {
    let sandbox = Sandbox::new();
    for variables in ["SLURM_PROCID=0 SLURM_NTASKS=8", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=1"] {
        sandbox.run_shell(&format!("{variables} {STRIDESCOPE} run -o plain true 2>&1; test -f plain"));
    }
    run_slurm_step(&sandbox, 0, 2, "0", "run -o plain touch ran").assert_error(2, &["-o names a directory"]);
    run_slurm_step(&sandbox, 0, 2, "0", "run --ranks 7 touch ran").assert_error(2, &["none of the job's 2 ranks"]);
    run_slurm_step(&sandbox, 0, 2, "x", "run touch ran").assert_error(2, &["SLURM_PROCID"]);
    run_slurm_step(&sandbox, 0, 2, "2", "run touch ran").assert_error(2, &["not below"]);
    run_slurm_step(&sandbox, 0, 2, "1", "run --ranks 0 ./missing").assert_error(127, &["missing"]);
    sandbox.run_stridescope(&["run", "--ranks", "0", "touch", "ran"]).assert_error(2, &["needs a launcher"]);
    sandbox.run_stridescope(&["merge", "--shard", "-o", "out", "plain"]).assert_error(2, &["needs a launcher"]);
    assert!(
        sandbox.run_stridescope(&["run", "--ranks", "3-1", "true"]).stderr.contains("\"3-1\" is not a rank")
            && !sandbox.resolve_path("ran").exists()
    );
}

#[test]
fn tasks_with_the_same_rank_never_overwrite_each_other() {
    let sandbox = Sandbox::new();
    let barrier = "touch started.$$; until [ $(ls started.* | wc -l) = 4 ]; do sleep 0.05; done";
    sandbox.run_shell(&format!(
        "for task in 0 1 2 3; do PMI_RANK=0 {STRIDESCOPE} run -o job sh -c '{barrier}' & done; wait"
    ));
    assert_eq!(sandbox.resolve_path("job").read_dir().unwrap().count(), 4);
}

#[test]
fn the_innermost_launcher_decides_the_rank() {
    let format_slurm_variables =
        |rank, size| format!("SLURM_STEP_ID={size} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size}");
    let task = format!("{} SLURM_TASK_PID=$$", format_slurm_variables(2, 4));
    // The variables of an ancestor, and those that the launcher adds.
    for (outer, inner) in [
        ("PMI_RANK=0 PMI_SIZE=32".to_owned(), format_slurm_variables(2, 4)),
        ("OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=3".to_owned(), format_slurm_variables(2, 4)),
        (format_slurm_variables(0, 8), "PMI_RANK=2 PMI_SIZE=4".to_owned()),
        (format_slurm_variables(1, 2), "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4".to_owned()),
        // srun passes stale variables on, though no ancestor of the task has them.
        (String::new(), format!("PMI_RANK=0 PMI_SIZE=32 MPI_LOCALRANKID=0 {task}")),
        (String::new(), format!("PMI_RANK=0 PMIX_RANK=0 {}", format_slurm_variables(2, 4))),
        (String::new(), format!("PMI_RANK=2 PMI_SIZE=4 {}", format_slurm_variables(0, 2))),
        (String::new(), format!("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 {}", format_slurm_variables(0, 4))),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write_file("task", format!("exec env {inner} {STRIDESCOPE} run -o job true"));
        sandbox.run_shell(&format!("{outer} sh -c 'sh task; true'"));
        assert!(sandbox.run_shell("ls job").starts_with("rank-2-of-4."), "{outer}, then {inner}");
    }
}

#[test]
fn the_shell_of_an_interactive_step_is_no_rank() {
    let sandbox = Sandbox::new();
    let variables = "SLURM_PTY_PORT=4000 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=32 PMI_RANK=0 PMI_SIZE=32 PMIX_RANK=0";
    assert!(sandbox.run_shell(&format!("{variables} {STRIDESCOPE} run -o plain true 2>&1")).contains("Saved to plain"));
    // A step that was started from that shell, directly and through a script.
    for (output, prefix) in [("direct", "exec"), ("wrapped", "")] {
        sandbox
            .run_shell(&format!("{prefix} env {variables} SLURM_TASK_PID=$$ {STRIDESCOPE} run -o {output} true; true"));
        assert!(sandbox.resolve_path(output).is_dir());
    }
    require_tools!("script");
    let command = format!("{variables} SLURM_TASK_PID=$$ {STRIDESCOPE} run -o terminal true; true");
    sandbox.run_command(&["script", "-qec", &command, "/dev/null"]).assert_success();
    assert!(sandbox.resolve_path("terminal").is_file());
}

#[test]
fn merging_different_programs_gives_a_warning() {
    let sandbox = Sandbox::new();
    for (file, command, source_directory, source_name) in [
        ("solver", "./solver small", "/build/app", "solver.c"),
        ("renamed", "env THREADS=4 ./solver-v2 large", "/build/app", "solver.c"),
        ("moved", "/opt/bin/solver", "/other/checkout", "solver.c"),
        ("same-name", "./solver", "/puzzles", "sudoku.c"),
        ("other", "./mesher", "/mesh", "solver.c"),
        ("train", "python3 -u train.py", "", ""),
        ("train-again", "/usr/bin/python3 jobs/train.py 5", "", ""),
        ("plot", "python3 plot.py", "", ""),
    ] {
        let mut profile = stridescope_profile::Profile::default();
        profile.runs.push(stridescope_profile::Run {
            command: command.into(),
            host: file.into(),
            ..Default::default()
        });
        let source = (format!("{source_directory}/{source_name}").into(), 1);
        profile.sources.extend((!source_name.is_empty()).then(|| (source, String::new())));
        synthetic::save_profile(profile, &sandbox.resolve_path(file));
    }
    for (files, is_mixed) in [
        ("solver renamed moved", false),
        ("train train-again", false),
        ("solver same-name", true),
        ("solver other", true),
        ("train plot", true),
    ] {
        let output = sandbox.run_shell(&format!("{STRIDESCOPE} merge -o {PROFILE} {files} 2>&1 >/dev/null"));
        let part = "2 different programs";
        assert_eq!([output.contains(part), sandbox.read_report(&[]).has_note(part)], [is_mixed; 2], "{files}");
    }
    // One job may consist of several programs.
    run_slurm_step(&sandbox, 0, 2, "0", "run -o job true").assert_success();
    run_slurm_step(&sandbox, 0, 2, "1", "run -o job sleep 0").assert_success();
    assert!(!read_json_report(&sandbox, &["job"]).has_diagnostic("different-programs"));
}

fn format_rounded(value: &Value) -> String {
    match value {
        Value::Number(number) => format!("{:.5e}", number.as_f64().unwrap()),
        Value::Array(items) => format!("{:?}", Vec::from_iter(items.iter().map(format_rounded))),
        Value::Object(fields) => {
            format!("{:?}", Vec::from_iter(fields.iter().map(|(name, value)| (name, format_rounded(value)))))
        }
        _ => value.to_string(),
    }
}

/// Compares six significant digits, as the order of summation differs.
#[track_caller]
fn assert_same_tables(actual: &Report, expected: &Report) {
    let round_rows = |report: &Report, table: &str| {
        let mut rows: Vec<Vec<_>> = report
            .get_table(table)
            .iter()
            .map(|row| row.as_object().unwrap().values().map(format_rounded).collect())
            .collect();
        rows.sort();
        rows
    };
    for table in stridescope_profile::tables::View::list_reported().map(|view| view.name) {
        assert_eq!(round_rows(actual, table), round_rows(expected, table), "{table}");
    }
}

#[test]
fn shards_of_a_large_job_merge_into_the_same_profile() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.resolve_path("job")).unwrap();
    for rank in 0..70 {
        let mut profile = synthetic::build_profile(20, "");
        profile.time[0].cpu_seconds += if rank == 41 { 8.0 } else { f64::from(rank) / 256.0 };
        profile.assign_rank(rank, Some("0-69".to_owned()));
        synthetic::save_profile(profile, &sandbox.resolve_path(&format!("job/rank-{rank:02}-of-70.1.stridescope")));
    }
    sandbox.run_stridescope(&["merge", "-o", PROFILE, "job"]).assert_success();
    let complete = sandbox.read_report(&[]);
    complete.assert_note("more than 64");
    let gather = complete.get_table("spread").iter().find(|row| row["line"] == synthetic::GATHER_LINE).unwrap();
    assert_eq!(select_columns([gather], &["min", "max", "max_rank"]), json!([[4.0, 12.0, 41]]));
    assert!(
        complete
            .get_table("findings")
            .iter()
            .any(|row| row["rule"] == "imbalance" && row["line"] == synthetic::GATHER_LINE)
    );
    assert_eq!(
        run_slurm_step(&sandbox, 1, 3, "0 1 2", "merge --shard -o shards job").assert_success().stdout.lines().count(),
        1
    );
    assert_same_tables(&read_json_report(&sandbox, &["shards"]), &complete);
    require_tools!("chromium", "chromedriver", "selenium-python");
    sandbox.run_stridescope(&["report", "--format", "html", "-o", "job.html", "shards"]).assert_success();
    crate::report_formats::run_browser_scenario(&sandbox, "check_ranks", "job.html");
}

#[test]
fn shards_of_an_import_give_the_same_profile() {
    let logs = require_corpus!("offload-logs");
    let sandbox = Sandbox::new();
    sandbox.run_shell(&format!("mkdir logs; cp {0}/cray*.log {0}/nv-*.log logs", logs.display()));
    let complete = sandbox.import_file(&["logs"]);
    for (step, size, tasks) in [(0, 3, "0 1 2"), (1, 16, "$(seq 0 15)")] {
        run_slurm_step(&sandbox, step, size, tasks, &format!("import --shard -o shards{step} logs")).assert_success();
        assert_same_tables(&read_json_report(&sandbox, &[&format!("shards{step}")]), &complete);
    }
}

#[test]
fn a_rank_of_a_large_job_saves_less_and_keeps_its_totals() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -g -O2", &Source::new("patterns/loops.c"));
    let complete = sandbox.profile_program(crate::support::Mode::Exact, &["./program", "1"]);
    run_slurm_step(&sandbox, 0, 100, "7", "run --exact -o job ./program 1").assert_success();
    let rank = "job/rank-007-of-100.77-0.stridescope";
    let get_file_size = |name| sandbox.resolve_path(name).metadata().unwrap().len();
    let select_gather_rows = |report: &Report| {
        select_columns(
            report
                .get_table("access")
                .iter()
                .filter(|row| row["function"] == "gather_elements" && row["pattern"] != "uniform"),
            &["line", "op", "pattern", "bytes"],
        )
    };
    assert!(get_file_size(rank) < get_file_size(PROFILE) && select_gather_rows(&complete) != json!([]));
    assert_eq!(select_gather_rows(&read_json_report(&sandbox, &[rank])), select_gather_rows(&complete));
}
