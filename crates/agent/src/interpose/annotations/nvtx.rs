//! NVTX 3, which has its tool fill in tables of functions.

use core::ffi::{c_char, c_int, c_uint};

use stridescope_counters::read_time_stamp;
use stridescope_protocol::region::MAX_REGIONS;

use super::get_name_bytes;
use crate::Process;
use crate::interpose::real::Pointer;
use crate::regions::{self, Region, RegionEnd};

const CALLBACKS: u32 = 1;
const CORE: c_int = 1;
const DOMAINS: c_int = 5;

/// What a push or a pop returns when no tool counts their depth.
const UNTRACKED: c_int = -2;

/// Each domain has a stack of its own, so its handle is a token. They are this plus the number of its name.
const DEFAULT_DOMAIN: u64 = 32;

/// A range's id has its region's number below the time stamp of its start.
const REGION_BITS: u32 = MAX_REGIONS.ilog2() + 1;

#[repr(C)]
struct Callbacks {
    bytes: usize,
    function_table: unsafe extern "C" fn(module: c_int, table: *mut *const *mut *const (), size: *mut c_uint) -> c_int,
}

#[repr(C)]
struct Attributes {
    others: [u64; 4],
    message_kind: i32,
    message: Pointer,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(export_table: unsafe extern "C" fn(u32) -> *const Callbacks) -> c_int {
    let core: &[(usize, *const ())] = &[
        (4, start_ex as _),
        (5, start_a as _),
        (6, start_w as _),
        (7, end_range as _),
        (8, push_ex as _),
        (9, push_a as _),
        (10, push_w as _),
        (11, pop_range as _),
    ];
    let domains: &[(usize, *const ())] = &[
        (2, domain_start as _),
        (3, end_domain_range as _),
        (4, domain_push as _),
        (5, pop_domain_range as _),
        (10, register_a as _),
        (11, register_w as _),
        (12, create_a as _),
        (13, create_w as _),
    ];
    // SAFETY: NVTX gives tables of the stated sizes, whose entries point at its variables for each function.
    unsafe {
        let Some(callbacks) = export_table(CALLBACKS).as_ref() else { return 0 };
        for (module, functions) in [(CORE, core), (DOMAINS, domains)] {
            let mut table = core::ptr::null();
            let mut size = 0;
            if (callbacks.function_table)(module, &mut table, &mut size) != 0 {
                functions
                    .iter()
                    .filter(|(id, _)| *id < size as usize)
                    .for_each(|&(id, function)| table.add(id).read().write(function));
            }
        }
    }
    1
}

/// Calls `use_name` with a wide string as UTF-8.
///
/// # Safety
/// The string is null or terminated.
unsafe fn with_wide_name<R>(text: *const u32, use_name: impl FnOnce(&[u8]) -> R) -> R {
    let mut buffer = [0; 1024];
    let mut length = 0;
    // SAFETY: reading stops at the terminator.
    let codes = (0..if text.is_null() { 0 } else { buffer.len() / 4 })
        .map(|index| unsafe { text.add(index).read() })
        .take_while(|&code| code != 0);
    for code in codes {
        length += char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER).encode_utf8(&mut buffer[length..]).len();
    }
    use_name(&buffer[..length])
}

/// # Safety
/// The attributes are null or as NVTX defines them.
unsafe fn with_message<R>(attributes: *const Attributes, use_name: impl FnOnce(&[u8]) -> R) -> R {
    // SAFETY: the kind says what the message is. A registered one is a region of ours.
    unsafe {
        match attributes.as_ref().map(|attributes| (attributes.message_kind, attributes.message)) {
            Some((1, text)) => use_name(get_name_bytes(text.cast())),
            Some((2, text)) => with_wide_name(text.cast(), use_name),
            Some((3, region)) if !region.is_null() => use_name((*region.cast::<Region>()).key),
            _ => use_name(get_name_bytes(core::ptr::null())),
        }
    }
}

fn start_range(name: &[u8]) -> u64 {
    regions::intern_region(name).map_or(0, |region| read_time_stamp() << REGION_BITS | u64::from(region.number))
}

fn push_range(domain: u64, name: &[u8]) -> c_int {
    regions::begin_region(name, domain.max(DEFAULT_DOMAIN));
    UNTRACKED
}

fn create_domain(name: &[u8]) -> u64 {
    DEFAULT_DOMAIN + 1 + (rapidhash::v3::rapidhash_v3(name) >> 16)
}

/// NVTX's functions that take a name, each as it gets that and what it does with it.
macro_rules! named {
    ($($function:ident $([$domain:ident])? ($type:ty) -> $result:ty = $with:ident, $body:expr;)*) => {$(
        unsafe extern "C" fn $function($($domain: u64,)? text: $type) -> $result {
            let body = $body;
            // SAFETY: the program passes what NVTX defines.
            unsafe { $with(text, body) }
        }
    )*};
}

/// # Safety
/// The string is null or terminated.
unsafe fn with_narrow_name<R>(text: *const c_char, use_name: impl FnOnce(&[u8]) -> R) -> R {
    // SAFETY: the caller meets the documented precondition.
    use_name(unsafe { get_name_bytes(text) })
}

named! {
    start_ex(*const Attributes) -> u64 = with_message, start_range;
    start_a(*const c_char) -> u64 = with_narrow_name, start_range;
    start_w(*const u32) -> u64 = with_wide_name, start_range;
    push_ex(*const Attributes) -> c_int = with_message, |name: &[u8]| push_range(0, name);
    push_a(*const c_char) -> c_int = with_narrow_name, |name: &[u8]| push_range(0, name);
    push_w(*const u32) -> c_int = with_wide_name, |name: &[u8]| push_range(0, name);
    domain_start[_domain](*const Attributes) -> u64 = with_message, start_range;
    domain_push[domain](*const Attributes) -> c_int = with_message, |name: &[u8]| push_range(domain, name);
    register_a[_domain](*const c_char) -> Option<&'static Region> = with_narrow_name, regions::intern_region;
    register_w[_domain](*const u32) -> Option<&'static Region> = with_wide_name, regions::intern_region;
    create_a(*const c_char) -> u64 = with_narrow_name, create_domain;
    create_w(*const u32) -> u64 = with_wide_name, create_domain;
}

extern "C" fn end_range(id: u64) {
    if let Some(region) =
        Process::get_inherited().and_then(|process| process.region_names.find_by_number(id as u32 & MAX_REGIONS))
    {
        let now = read_time_stamp();
        regions::add_detached(
            region,
            now - ((now << REGION_BITS).wrapping_sub(id >> REGION_BITS << REGION_BITS) >> REGION_BITS).min(now),
        );
    }
}

extern "C" fn end_domain_range(_domain: u64, id: u64) {
    end_range(id);
}

extern "C" fn pop_range() -> c_int {
    pop_domain_range(0)
}

extern "C" fn pop_domain_range(domain: u64) -> c_int {
    regions::end_region(RegionEnd::Token(domain.max(DEFAULT_DOMAIN)));
    UNTRACKED
}
