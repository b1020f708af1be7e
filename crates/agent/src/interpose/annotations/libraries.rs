//! The markers of Caliper, PAPI, LIKWID and TAU. Each call also reaches its own library.

use core::ffi::c_char;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use super::get_name_bytes;
use crate::ThreadLocals;
use crate::interpose::hook::{Call, hooks};
use crate::regions::{self, OVERLAPPING, Region, RegionEnd};

/// TAU's timers, by handle.
static TIMERS: [(AtomicU64, AtomicPtr<Region>); 4096] =
    [const { (AtomicU64::new(0), AtomicPtr::new(core::ptr::null_mut())) }; _];

/// Tells Caliper's loops in C from its objects, whose tokens are their addresses.
const LOOP: u64 = 16;

hooks! {
    cali_begin_region cali_begin_phase cali_begin_comm_region Tau_start Tau_pure_start => |call| begin_region(call, 0, 0);
    PAPI_hl_region_begin likwid_markerStartRegion => |call| begin_region(call, 0, OVERLAPPING);
    cali_end_region cali_end_phase cali_end_comm_region Tau_stop Tau_pure_stop PAPI_hl_region_end likwid_markerStopRegion
        => |call| end_region(call, Some(RegionEnd::Name(get_name(call, 0))));

    _ZN4cali8FunctionC1EPKc _ZN4cali15ScopeAnnotationC1EPKc _ZN4cali4LoopC1EPKc => |call| begin_region(call, 1, get_word(call, 0));
    _ZN4cali8FunctionD1Ev _ZN4cali15ScopeAnnotationD1Ev _ZN4cali4LoopD1Ev _ZN4cali4Loop3endEv => |call| end_region(call, Some(RegionEnd::Token(get_word(call, 0))));
    cali_begin_string => |call| if is_loop(get_word(call, 0)) { begin_region(call, 1, LOOP) };
    cali_end => |call| if is_loop(get_word(call, 0)) { end_region(call, Some(RegionEnd::Token(LOOP))) };

    Tau_profile_c_timer => register_timer;
    Tau_lite_start_timer Tau_start_timer => |call| {
        let timer = find_timer(get_word(call, 0));
        if forward_outermost(call) { timer.into_iter().for_each(|region| regions::begin_region(region.key, 0)) }
    };
    Tau_lite_stop_timer Tau_stop_timer => |call| end_region(call, find_timer(get_word(call, 0)).map(|region| RegionEnd::Name(region.key)));
}

fn get_word(call: &Call, index: usize) -> u64 {
    // SAFETY: only arguments in registers are asked for.
    unsafe { call.get_argument(index) }
}

fn get_name<'a>(call: &Call, index: usize) -> &'a [u8] {
    // SAFETY: it is only asked of arguments that are names, while their call lasts.
    unsafe { get_name_bytes(get_word(call, index) as *const c_char) }
}

fn get_reentry_flag() -> Option<&'static core::cell::Cell<bool>> {
    ThreadLocals::get_current().map(|locals| &locals.annotations.is_inside)
}

/// Makes the call, and returns true, unless the library itself is calling.
fn forward_outermost(call: &mut Call) -> bool {
    let Some(is_inside) = get_reentry_flag().filter(|is_inside| !is_inside.replace(true)) else { return false };
    // SAFETY: none of these functions takes more than six words.
    unsafe { call.forward_call(6) };
    is_inside.set(false);
    true
}

/// The other tool's work stays outside the region.
fn begin_region(call: &mut Call, name_index: usize, token: u64) {
    let name = get_name(call, name_index);
    if forward_outermost(call) {
        regions::begin_region(name, token);
    }
}

fn end_region(call: &mut Call, region_end: Option<RegionEnd>) {
    if let Some(region_end) = region_end.filter(|_| get_reentry_flag().is_some_and(|is_inside| !is_inside.get())) {
        regions::end_region(region_end);
    }
    forward_outermost(call);
}

fn is_loop(attribute: u64) -> bool {
    static VARIABLE: AtomicPtr<u64> = AtomicPtr::new(core::ptr::null_mut());
    // SAFETY: the name is terminated, and the symbol is Caliper's 64-bit id.
    unsafe {
        if VARIABLE.load(Acquire).is_null() {
            VARIABLE.store(libc::dlsym(libc::RTLD_DEFAULT, c"cali_loop_attr_id".as_ptr()).cast(), Release);
        }
        VARIABLE.load(Acquire).as_ref() == Some(&attribute)
    }
}

/// The slots in which a handle can be, up to the first empty one.
fn get_probe_sequence(handle: u64) -> impl Iterator<Item = &'static (AtomicU64, AtomicPtr<Region>)> {
    let home = (handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as usize;
    TIMERS[home..].iter().chain(&TIMERS[..home])
}

fn find_timer(handle: u64) -> Option<&'static Region> {
    let (_, region) = get_probe_sequence(handle).find(|(known, _)| [0, handle].contains(&known.load(Acquire)))?;
    // SAFETY: the pointer is null or a region, and those are never freed.
    unsafe { region.load(Acquire).as_ref() }
}

fn register_timer(call: &mut Call) {
    let handle_address = get_word(call, 0) as *const u64;
    let name = get_name(call, 1);
    if !forward_outermost(call) {
        return;
    }
    // SAFETY: the first argument is where TAU keeps the handle.
    let handle = unsafe { handle_address.read_volatile() };
    if let Some(region) = (handle != 0 && find_timer(handle).is_none()).then(|| regions::intern_region(name)).flatten()
    {
        let claim = |(known, _): &&(AtomicU64, _)| {
            known.compare_exchange(0, handle, AcqRel, Acquire).err().is_none_or(|other| other == handle)
        };
        get_probe_sequence(handle)
            .find(claim)
            .into_iter()
            .for_each(|(_, slot)| slot.store(core::ptr::from_ref(region).cast_mut(), Release));
    }
}
