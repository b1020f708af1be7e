//! The table through which the static library reaches the agent.

use core::ffi::{c_char, c_int};
use core::ptr::{null, null_mut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::counter_table::LaneSite;
use stridescope_protocol::counters::MAX_READING_WORDS;
use stridescope_protocol::message::CodeAddress;
use stridescope_protocol::services::{MAX_NUMBERED_THREADS, Services};

use crate::clean_call::make_clean_call;
use crate::regions::{self, RegionEnd};
use crate::{Process, Thread, ThreadLocals};

#[unsafe(export_name = "stridescope_services_1")]
static SERVICES: Services =
    Services { register_lane_site, get_thread_region, begin_region, end_region, read_counters, get_counter_name };

unsafe extern "C" fn register_lane_site(site: *const LaneSite) -> *mut LaneSite {
    // SAFETY: the caller passes a site that its text follows.
    let (mut site, text) =
        unsafe { (*site, core::slice::from_raw_parts(site.add(1).cast(), (*site).get_text_bytes())) };
    let mut record = None;
    make_clean_call(|caller| {
        let Some(process) = Process::get_current() else { return };
        let call = site.caller.saturating_sub(1);
        site.caller = CodeAddress::new(process.resolve_module(call).map_or(0, |module| module.number), call).0;
        site.thread = caller.map_or(u32::MAX, |(thread, _)| thread.slot.thread.load(Relaxed)).into();
        record = process.add_table_record(&site, text, 0);
    });
    record.unwrap_or(null_mut())
}

extern "C" fn get_thread_region() -> *const AtomicU32 {
    // A library's constructor can run before the agent's.
    crate::start_agent();
    let has_own_rows =
        |locals: &&ThreadLocals| Thread::is_tracked() && locals.slot.get().thread.load(Relaxed) < MAX_NUMBERED_THREADS;
    ThreadLocals::get_current().filter(has_own_rows).map_or(null(), |locals| &raw const locals.regions.tag)
}

unsafe extern "C" fn begin_region(name: *const u8, bytes: usize) {
    // SAFETY: the caller passes a name of this length.
    regions::begin_region(unsafe { core::slice::from_raw_parts(name, bytes) }, 0);
}

unsafe extern "C" fn end_region(name: *const u8, bytes: usize) {
    // SAFETY: the caller passes a name of this length.
    regions::end_region(RegionEnd::Name(unsafe { core::slice::from_raw_parts(name, bytes) }));
}

unsafe extern "C" fn read_counters(values: *mut i64, capacity: c_int) -> c_int {
    let Some(locals) = ThreadLocals::get_current() else { return 0 };
    let counters = &locals.counters;
    let setup = &locals.process.get().collector.session.counters;
    let mut reading = [0; MAX_READING_WORDS];
    counters.read_groups(setup, &mut reading);
    let events = (0..).take_while(|&event| !get_counter_name(event).is_null()).count() as c_int;
    for event in 0..capacity.clamp(0, events) as usize {
        let value =
            setup.get_scaled_value(event, &reading, counters.get_lost_groups()).map_or(-1, |(count, _)| count as i64);
        // SAFETY: the caller has capacity for `capacity` values.
        unsafe { values.add(event).write(value) };
    }
    events
}

extern "C" fn get_counter_name(index: c_int) -> *const c_char {
    let name = Process::get_inherited()
        .and_then(|process| process.collector.session.counters.names.get(index as usize))
        .map(|name| name.as_c_str());
    name.filter(|name| !name.is_empty()).map_or(null(), |name| name.as_ptr())
}
