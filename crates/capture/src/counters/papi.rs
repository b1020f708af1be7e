//! Finds the system's libpapi, and probes which events it supports.

use std::ffi::{CStr, CString};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use stridescope_counters::papi::Papi;
use stridescope_protocol::counters::Counter;

pub const VARIABLE: &str = "STRIDESCOPE_PAPI";

/// The child's response is one of these status bytes, a component, a multiplexing flag and a message.
const SUPPORTED: u8 = 0;
const REJECTED: u8 = 1;
const UNKNOWN: u8 = 2;

pub enum ProbeResult {
    Supported { component: u8, is_multiplexed: bool },
    Rejected(String),
    Unknown,
}

pub fn find_library() -> Option<CString> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let prefixes = std::env::split_paths(&search_path).filter(|directory| directory.join("papi_avail").is_file());
    let installed =
        prefixes.flat_map(|directory| ["../lib/libpapi.so", "../lib64/libpapi.so"].map(|path| directory.join(path)));
    let searched =
        ["", ".7.2", ".7.1", ".7.0", ".6.0", ".5"].map(|version| PathBuf::from(format!("libpapi.so{version}")));
    let candidates: Vec<_> =
        std::env::var_os(VARIABLE).map_or_else(|| installed.chain(searched).collect(), |path| vec![path.into()]);
    // The program may change its working directory.
    let make_absolute =
        |path: PathBuf| if path.components().count() > 1 { std::path::absolute(path).ok() } else { Some(path) };
    let mut names = candidates
        .into_iter()
        .filter_map(make_absolute)
        .filter_map(|path| CString::new(path.into_os_string().into_vec()).ok());
    names.find(|name| run_in_child(|| vec![Papi::load(name).is_some().into()]) == [1])
}

/// Whether the last of these counters can be counted together with the others of its component.
pub fn probe_counters(library: &CStr, counters: &[Counter]) -> ProbeResult {
    extern "C" fn ignore_overflow(_: i32, _: *mut std::ffi::c_void, _: i64, _: *mut std::ffi::c_void) {}
    let response = run_in_child(|| {
        let Some(papi) = Papi::load(library) else { return Vec::new() };
        let Some(last) = counters.last() else { return Vec::new() };
        // SAFETY: the result is null or one of PAPI's constant strings.
        let get_message = |code| unsafe { (papi.strerror)(code).as_ref().map(|text| CStr::from_ptr(text)) };
        let encode_rejection = |code| [&[REJECTED, 0, 0], get_message(code).unwrap_or_default().to_bytes()].concat();
        let find_component =
            |counter: &Counter| papi.find_event(counter.papi_name.as_c_str()).map(|(_, component)| component);
        if let Err(code) = papi.initialize() {
            return encode_rejection(code);
        }
        let Ok(last_component) = find_component(last) else { return vec![UNKNOWN, 0, 0] };
        let try_start = |is_multiplexed| {
            let set: Vec<_> = counters
                .iter()
                .filter(|counter| find_component(counter) == Ok(last_component))
                .map(|&counter| Counter { is_multiplexed, ..counter })
                .collect();
            papi.start_set(set.iter(), ignore_overflow)
                .map(|_| vec![SUPPORTED, last_component as u8, is_multiplexed.into()])
        };
        try_start(false)
            .or_else(|code| if counters.len() > 1 { try_start(true).map_err(|_| code) } else { Err(code) })
            .unwrap_or_else(encode_rejection)
    });
    match response[..] {
        [SUPPORTED, component, multiplexing_flag] => {
            ProbeResult::Supported { component, is_multiplexed: multiplexing_flag != 0 }
        }
        [UNKNOWN, ..] => ProbeResult::Unknown,
        [REJECTED, _, _, ref text @ ..] => {
            ProbeResult::Rejected(format!("PAPI error: {}", String::from_utf8_lossy(text)))
        }
        _ => ProbeResult::Rejected("libpapi crashed during the query".to_owned()),
    }
}

/// PAPI starts threads, opens descriptors and sets variables, none of which the program should inherit.
fn run_in_child(task: impl FnOnce() -> Vec<u8>) -> Vec<u8> {
    let Ok((mut reader, mut writer)) = std::io::pipe() else { return Vec::new() };
    let mut response = Vec::new();
    // SAFETY: this process has no other thread yet, and the child never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let _ = writer.write_all(&task());
            libc::_exit(0);
        }
        drop(writer);
        let _ = reader.read_to_end(&mut response);
        (child > 0).then(|| libc::waitpid(child, std::ptr::null_mut(), 0));
    }
    response
}
