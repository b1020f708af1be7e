//! Synthetic profiles, with a row in every table. The benchmarks use them too.

use std::path::Path;
use std::sync::Arc;

use stridescope_profile::*;

pub const GATHER_LINE: u32 = 21;

/// `decoration` is added to every name and source line. There are `site_count` lines of plain accesses besides the findings.
pub fn build_profile(site_count: u32, decoration: &str) -> Profile {
    let create_name = |text: &str| Name::from(format!("{text}{decoration}"));
    let mut profile = Profile::default();
    let solver = Name::from(format!("/build/{decoration}app/solver.c"));
    let mut add_location = |file: &Name, line: u32, function: &str, text: &str| {
        profile.sources.insert((file.clone(), line), format!("{text}{decoration}"));
        Arc::new(Location {
            file: Some(file.clone()),
            line: Some(line),
            function: Some(create_name(function)),
            module: Some(create_name("/build/app/app").into()),
        })
    };
    let gather = add_location(&solver, GATHER_LINE, "multiply", "    for (i = 0; i < n; i++) y[i] += x[index[i]];");
    let counter_update = add_location(&solver, 30, "count_hits", "    hits[thread] += 1; /* each its own */");
    let copy = add_location(&solver, 40, "main", "    #pragma omp target map(to: table[:n])");
    let files: Vec<_> =
        (0..site_count.div_ceil(500)).map(|file| Name::from(format!("/build/app/part{file}.c"))).collect();
    let add_plain_location = |site: u32| {
        add_location(
            &files[site as usize / 500],
            1 + site % 500,
            &format!("step{}", site / 20),
            &format!("    a[i] = b[i] * {site};"),
        )
    };
    let plain: Vec<_> = (0..site_count).map(add_plain_location).collect();
    let create_context = |thread: u32| ExecutionContext {
        process: Some(100 + thread % 2),
        thread: Some(thread),
        region: Some(Region::new_user(create_name(["solve", "setup"][thread as usize % 2]))),
    };
    let create_time = |location: &Arc<Location>, thread, cpu_seconds: f64| Time {
        location: location.clone(),
        context: create_context(thread),
        callers: Some(Stack::new(Arc::new(Location { line: Some(44), ..Location::clone(&copy) }).into(), None)),
        cpu_seconds,
        samples: (cpu_seconds * 250.0).ceil() as u64,
        ..Time::default()
    };
    let create_stream = |location: &Arc<Location>, object, pattern, accesses: u64| AccessStream {
        location: location.clone(),
        context: create_context(0),
        object: Some(DataObject::new_global(create_name(object))),
        stride_bytes: (pattern == Pattern::Unit).then_some(8),
        address_source: Some(if pattern == Pattern::Unit { AddressSource::Computed } else { AddressSource::Index }),
        recorded: 100_000,
        line_use: Some(if pattern == Pattern::Unit { 1.0 } else { 0.125 }),
        fetched_lines: Some(accesses as f64),
        footprint_bytes: Some(1 << 28),
        span_bytes: Some(1 << 28),
        instructions: vec![InstructionCount { pc: Some(0x1234), field: None, accesses, bytes: 8 * accesses }],
        strides: vec![StrideBin { min_bytes: 8, max_bytes: 8, count: accesses }],
        ..AccessStream::new(Op::Load, pattern, 8)
    };
    profile.runs.push(Run {
        command: create_name("./app").to_string(),
        wall_seconds: 3.0,
        exit_code: Some(0),
        cores: Some(4),
        processes: 2,
        threads: 4,
        ..Run::default()
    });
    profile.time.push(create_time(&gather, 0, 4.0));
    profile.streams.push(AccessStream {
        indices: (0..200).map(|index| index * 7919 % 1009).collect(),
        ..create_stream(&gather, "x", Pattern::Irregular, 1 << 28)
    });
    for (site, location) in (0..).zip(&plain) {
        profile.time.push(create_time(location, site % 4, 2.0 / f64::from(site_count)));
        profile.streams.push(create_stream(location, "b", Pattern::Unit, 1000 + u64::from(site) * 7919 % 10_007));
        profile.lanes.push(Lanes {
            location: location.clone(),
            width: 8,
            calls: 100,
            active_lanes: 800,
            ..Lanes::default()
        });
    }
    for thread in 0..4 {
        let location = counter_update.clone();
        let context = create_context(thread);
        let object = Some(DataObject::new_global(create_name("hits")));
        let offset = 8 * u64::from(thread);
        profile.time.push(create_time(&location, thread, 0.5));
        profile.faults.push(Fault {
            location: location.clone(),
            context: context.clone(),
            kind: Fault::MINOR.into(),
            object: object.clone(),
            count: 9,
            is_exact: true,
            ..Fault::default()
        });
        profile.samples.push(EventSample {
            location: location.clone(),
            context: context.clone(),
            event: create_name("cycles"),
            count: 1000,
            ..EventSample::default()
        });
        let event = Name::from(Counter::TIME);
        let inclusive = Some(1.0);
        let counter = Counter {
            event: event.clone(),
            standard_event: event,
            is_seconds: true,
            calls: 1,
            inclusive,
            exclusive: inclusive,
            ..Counter::default()
        };
        profile.counters.push(Counter { location: location.clone(), context: context.clone(), ..counter });
        let kind = SharingKind::False;
        let group = object.clone();
        let first_offset = Some(offset);
        let last_offset = Some(offset + 7);
        profile.sharing.push(Sharing {
            field: None,
            wrapper_call: None,
            location,
            context,
            pc: None,
            kind,
            threads: 4,
            object,
            group,
            score: 1 << 24,
            fraction: 1.0,
            is_writer: true,
            first_offset,
            last_offset,
        });
    }
    let api = Some(OffloadApi::OpenMp);
    let wasted = CountAndBytes { count: 9, bytes: 9 << 20 };
    profile.transfers.push(Transfer {
        location: copy.clone(),
        context: create_context(0),
        device: 0,
        api,
        direction: Direction::ToDevice,
        variable: Some(DataObject::new_named(create_name("table"))),
        is_metadata: false,
        is_predicted: false,
        has_contents: true,
        count: Some(10),
        bytes: Some(10 << 20),
        seconds: Some(0.1),
        kinds: TransferKinds { wasted, duplicate: wasted, ..TransferKinds::default() },
        interval_mask: 0x3ff,
    });
    profile.kernels.push(Kernel {
        location: copy,
        api,
        name: Some(create_name("advance")),
        launches: 10,
        seconds: Some(0.2),
        ..Kernel::default()
    });
    profile.add_diagnostic(stridescope_profile::diagnostic::AgentDiagnostic::AgentPanic {
        message: create_name("injected").to_string(),
    });
    profile
}

pub fn save_profile(mut profile: Profile, path: &Path) {
    profile.findings = stridescope_rules::evaluate_rules(&profile);
    stridescope_store::Output::from_path(path)
        .unwrap()
        .write_profile(&profile, stridescope_report::render_diagnostic)
        .unwrap();
}
