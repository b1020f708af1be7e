//! A live run's rows refer to whole call stacks, allocation stacks and build ids.

use stridescope_profile::{Location, ObjectKind, Profile, Stack};

use crate::support::{Mode, PROFILE, Sandbox, Source};

const CALLERS: [&str; 5] = ["relax_grid", "smooth_grid", "run_cycle", "solve_system", "main"];
const BUILD_ID: &str = "0123456789abcdef0123456789abcdef01234567";

fn record_contexts(mode: Mode, step_count: &str) -> Profile {
    let sandbox = Sandbox::new();
    let compiler = format!("gcc -O2 -g -fno-optimize-sibling-calls -Wl,--build-id=0x{BUILD_ID}");
    sandbox.compile_program(&compiler, &Source::new("attribution/contexts.c"));
    sandbox.record_profile(mode, &["./program", step_count]).assert_success();
    stridescope_store::read_profile(&sandbox.resolve_path(PROFILE)).unwrap()
}

fn is_in_sweep(location: &Location) -> bool {
    location.function.as_deref() == Some("sweep_grid")
}

fn list_functions(stack: &Option<Stack>) -> Vec<&str> {
    stack.iter().flat_map(Stack::iter).map(|frame| frame.location.function.as_deref().unwrap()).collect()
}

#[test]
fn timer_samples_keep_their_whole_stack_and_build_id() {
    require_tools!("gcc");
    let profile = record_contexts(Mode::Sampled, "1500");
    let row = profile.time.iter().filter(|row| is_in_sweep(&row.location)).max_by_key(|row| row.samples).unwrap();
    assert_eq!(list_functions(&row.callers), CALLERS);
    let calls = row.callers.iter().flat_map(Stack::iter);
    let attributes: Vec<_> = calls.take(2).map(|call| (call.is_inlined, call.pc.is_some(), call.column)).collect();
    assert_eq!(attributes, [(true, false, Some(49)), (false, true, Some(50))]);
    assert_eq!(row.location.module.as_ref().unwrap().build_id.as_deref(), Some(BUILD_ID));
}

#[test]
fn accesses_have_their_calling_context_and_allocation_stack() {
    require_tools!("gcc");
    let profile = record_contexts(Mode::Exact, "2");
    let streams = profile.streams.iter().filter(|stream| is_in_sweep(&stream.location));
    let stream = streams.max_by_key(|stream| stream.sum_accesses()).unwrap();
    assert_eq!(list_functions(&stream.callers), CALLERS);
    let object = stream.object.as_ref().unwrap();
    assert_eq!((object.kind, object.is_inferred), (ObjectKind::Heap, false));
    assert_eq!(object.location.as_ref().unwrap().function.as_deref(), Some("main"));
    assert_eq!(list_functions(&object.stack), ["xcalloc", "main"]);
}
