//! Builds synthetic profiles of one source file, `/src/app.c`. Each `add_*` returns its row for further changes.

use std::sync::Arc;

use stridescope_profile::*;

const SAMPLES_PER_SECOND: f64 = 250.0;

/// A sampled run of 10 s on 4 cores, with 5 s of CPU time on line 1 (`time[0]`) and 5 s on line 99 (`time[1]`).
pub fn build_profile() -> Profile {
    let mut profile = Profile::default();
    profile.runs.push(Run { wall_seconds: 10.0, cores: Some(4), processes: 1, ..Run::default() });
    profile.add_time(1, 5.0);
    profile.add_time(99, 5.0);
    profile
}

pub fn build_location(line: u32) -> Arc<Location> {
    let file = Some("/src/app.c".into());
    Arc::new(Location { file, line: Some(line), function: Some("main".into()), ..Location::default() })
}

/// One call, at `line`.
pub fn build_stack(line: u32) -> Stack {
    Stack::new(build_location(line).into(), None)
}

/// The heap blocks that `line` allocates.
pub fn build_allocation(line: u32) -> DataObject {
    DataObject::new_allocation(ObjectKind::Heap, build_location(line), None)
}

/// A job that has one rank for each of `profiles`.
pub fn merge_ranks(profiles: impl IntoIterator<Item = Profile>) -> Profile {
    let mut merger = Merger::default();
    for (rank, mut profile) in (0..).zip(profiles) {
        profile.assign_rank(rank, None);
        merger.add_profile(profile);
    }
    merger.finish()
}

pub trait ProfileBuilder {
    fn add_time(&mut self, line: u32, cpu_seconds: f64) -> &mut Time;

    /// Divides the 10 s of [`build_profile`] between line 1, which gets `fraction`, and line 99.
    fn set_time_fraction(&mut self, fraction: f64);

    /// Loads of 8 B from the global `x`, each of which fetches a cache line. The footprint is not known.
    fn add_stream(&mut self, line: u32, pattern: Pattern, access_count: f64) -> &mut AccessStream;

    /// 1,000 load requests of full warps, with no sectors or passes.
    fn add_warp_stream(&mut self, line: u32) -> &mut AccessStream;

    /// `thread`, of two, writes its own 8 bytes of the global `x`. Half of its 2 million accesses move the cache line.
    fn add_sharing(&mut self, line: u32, kind: SharingKind, thread: u32) -> &mut Sharing;

    /// What `line` allocates, once.
    fn add_object(&mut self, line: u32, peak_bytes: u64) -> &mut Object;

    /// Minor page faults of thread 0, in what `allocation_line` allocates.
    fn add_faults(&mut self, line: u32, allocation_line: Option<u32>, count: u64) -> &mut Fault;

    /// One call of a parallel region at `line`, in which each thread works for its entry of `thread_seconds`.
    fn add_team(&mut self, line: u32, thread_seconds: &[f64]);

    /// Hashed OpenMP uploads of the variable `a`, which take 1 s. None of them is wasted.
    fn add_transfer(&mut self, line: u32, count: u64, bytes: u64) -> &mut Transfer;

    /// OpenMP allocations for the variable `a`, which take 1 s. None of them is repeated.
    fn add_mapping(&mut self, line: u32, count: u64, bytes: u64) -> &mut Mapping;

    /// One launch of the OpenMP kernel `main`, in 80 blocks of 128 threads.
    fn add_kernel(&mut self, line: u32, seconds: f64) -> &mut Kernel;

    fn add_mirror_clause(&mut self, line: u32, clause: &str, variable: &str);

    /// 1,000 calls of masked code that is 8 lanes wide.
    fn add_lanes(&mut self, line: u32, active_lanes: u64) -> &mut Lanes;

    /// The same for an ISPC statement that spans `lines`.
    fn add_ispc_statement(&mut self, lines: [u32; 2], note: &str, active_lanes: u64) -> &mut Lanes;
}

impl ProfileBuilder for Profile {
    fn add_time(&mut self, line: u32, cpu_seconds: f64) -> &mut Time {
        let samples = (cpu_seconds * SAMPLES_PER_SECOND).ceil() as u64;
        self.time.push_mut(Time { location: build_location(line), cpu_seconds, samples, ..Time::default() })
    }

    fn set_time_fraction(&mut self, fraction: f64) {
        self.time[0].cpu_seconds = 10.0 * fraction;
        self.time[1].cpu_seconds = 10.0 * (1.0 - fraction);
    }

    fn add_stream(&mut self, line: u32, pattern: Pattern, access_count: f64) -> &mut AccessStream {
        let accesses = access_count as u64;
        self.streams.push_mut(AccessStream {
            location: build_location(line),
            object: Some(DataObject::new_global("x")),
            recorded: 1000,
            fetched_lines: Some(access_count),
            instructions: vec![InstructionCount { pc: Some(0x1234), field: None, accesses, bytes: 8 * accesses }],
            ..AccessStream::new(Op::Load, pattern, 8)
        })
    }

    fn add_warp_stream(&mut self, line: u32) -> &mut AccessStream {
        let stream = self.add_stream(line, Pattern::Strided, 32_000.0);
        stream.stride_bytes = Some(128);
        stream.warps.requests = 1000;
        stream
    }

    fn add_sharing(&mut self, line: u32, kind: SharingKind, thread: u32) -> &mut Sharing {
        self.sharing.push_mut(Sharing {
            field: None,
            wrapper_call: None,
            location: build_location(line),
            context: build_context(thread),
            pc: None,
            kind,
            threads: 2,
            object: Some(DataObject::new_global("x")),
            group: Some(DataObject::new_global("x")),
            score: 1_000_000,
            fraction: 0.5,
            is_writer: true,
            first_offset: Some(8 * u64::from(thread)),
            last_offset: Some(8 * u64::from(thread) + 7),
        })
    }

    fn add_object(&mut self, line: u32, peak_bytes: u64) -> &mut Object {
        self.objects.push_mut(Object { allocations: 1, peak_bytes, ..Object::new(build_allocation(line)) })
    }

    fn add_faults(&mut self, line: u32, allocation_line: Option<u32>, count: u64) -> &mut Fault {
        self.faults.push_mut(Fault {
            location: build_location(line),
            context: build_context(0),
            kind: Fault::MINOR.into(),
            object: allocation_line.map(build_allocation),
            count,
            ..Fault::default()
        })
    }

    fn add_team(&mut self, line: u32, thread_seconds: &[f64]) {
        let region = Region::new_parallel(&build_location(line));
        for (thread, &cpu_seconds) in (0..).zip(thread_seconds) {
            let context = ExecutionContext { region: Some(region.clone()), ..build_context(thread) };
            self.counters.push(Counter {
                location: build_location(line),
                context: context.clone(),
                event: Counter::TIME.into(),
                standard_event: Counter::TIME.into(),
                calls: 1,
                inclusive: Some(10.0),
                ..Counter::default()
            });
            let time = self.add_time(line + 1, cpu_seconds);
            time.context = context;
            time.parallel = Some(region.clone());
        }
    }

    fn add_transfer(&mut self, line: u32, count: u64, bytes: u64) -> &mut Transfer {
        self.transfers.push_mut(Transfer {
            location: build_location(line),
            context: ExecutionContext::default(),
            device: 0,
            api: Some(OffloadApi::OpenMp),
            direction: Direction::ToDevice,
            variable: Some(DataObject::new_named("a")),
            is_metadata: false,
            is_predicted: false,
            has_contents: true,
            count: Some(count),
            bytes: Some(bytes),
            seconds: Some(1.0),
            kinds: TransferKinds::default(),
            interval_mask: 0,
        })
    }

    fn add_mapping(&mut self, line: u32, count: u64, bytes: u64) -> &mut Mapping {
        self.mappings.push_mut(Mapping {
            location: build_location(line),
            api: Some(OffloadApi::OpenMp),
            variable: Some(DataObject::new_named("a")),
            all: CountAndBytes { count, bytes },
            seconds: Some(1.0),
            ..Mapping::default()
        })
    }

    fn add_kernel(&mut self, line: u32, seconds: f64) -> &mut Kernel {
        self.kernels.push_mut(Kernel {
            location: build_location(line),
            api: Some(OffloadApi::OpenMp),
            name: Some("main".into()),
            launches: 1,
            grid: Some(80),
            block: Some(128),
            seconds: Some(seconds),
            ..Kernel::default()
        })
    }

    fn add_mirror_clause(&mut self, line: u32, clause: &str, variable: &str) {
        self.mirror_clauses.push(MirrorClause {
            location: build_location(line),
            context: ExecutionContext::default(),
            variable: DataObject::new_named(variable),
            clause: clause.into(),
            count: 1,
        });
    }

    fn add_lanes(&mut self, line: u32, active_lanes: u64) -> &mut Lanes {
        self.lanes.push_mut(Lanes {
            location: build_location(line),
            note: Some(Lanes::MASKED.into()),
            width: 8,
            calls: 1000,
            active_lanes,
            ..Lanes::default()
        })
    }

    fn add_ispc_statement(&mut self, [first_line, last_line]: [u32; 2], note: &str, active_lanes: u64) -> &mut Lanes {
        let row = self.add_lanes(first_line, active_lanes);
        row.source = LaneSource::Ispc;
        row.note = Some(note.into());
        row.statement = Some(build_location(first_line));
        row.last_line = Some(last_line);
        row
    }
}

fn build_context(thread: u32) -> ExecutionContext {
    ExecutionContext { thread: Some(thread), ..ExecutionContext::default() }
}
