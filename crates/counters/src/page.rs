//! Reads a hardware counter without a system call, by the protocol of perf_event_open(2).

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

const HAS_RDPMC: u64 = 1 << 2;
const HAS_TIME: u64 = 1 << 3;

/// The start of a `perf_event_mmap_page`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Page {
    pub versions: [u32; 2],
    pub lock: u32,
    pub index: u32,
    pub offset: i64,
    pub time_enabled: u64,
    pub time_running: u64,
    pub capabilities: u64,
    pub pmc_width: u16,
    pub time_shift: u16,
    pub time_mult: u32,
    pub time_offset: u64,
}

/// The count, and the enabled and running times. `None` if they are currently available only through `read`.
///
/// # Safety
/// The page can be read.
pub unsafe fn read_counter(
    page: *const Page,
    rdpmc: impl Fn(u32) -> u64,
    time_stamp: impl Fn() -> u64,
) -> Option<[u64; 3]> {
    // SAFETY: the caller guarantees the validity of the page. The kernel changes it only while this thread is
    // interrupted.
    let read_lock = || unsafe { (&raw const (*page).lock).read_volatile() };
    loop {
        let before = read_lock();
        compiler_fence(SeqCst);
        // SAFETY: as above.
        let state = unsafe { page.read_volatile() };
        let is_usable = state.capabilities & HAS_RDPMC != 0 && state.index != 0 && (1..=64).contains(&state.pmc_width);
        // Without the time, a counter that is multiplexed cannot be scaled.
        let has_time = state.capabilities & HAS_TIME != 0;
        let result = (is_usable && (has_time || state.time_enabled == state.time_running)).then(|| {
            let unused_bits = 64 - state.pmc_width;
            let count = state.offset.wrapping_add((rdpmc(state.index - 1) << unused_bits) as i64 >> unused_bits);
            let elapsed_nanoseconds = || {
                state.time_offset.wrapping_add(
                    ((u128::from(time_stamp()) * u128::from(state.time_mult)) >> (state.time_shift % 64)) as u64,
                )
            };
            let elapsed_nanoseconds = if has_time { elapsed_nanoseconds() } else { 0 };
            [
                count as u64,
                state.time_enabled.wrapping_add(elapsed_nanoseconds),
                state.time_running.wrapping_add(elapsed_nanoseconds),
            ]
        });
        compiler_fence(SeqCst);
        if read_lock() == before {
            return result;
        }
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;

    fn create_page() -> Page {
        Page {
            index: 3,
            offset: 1000,
            pmc_width: 48,
            capabilities: HAS_RDPMC,
            time_enabled: 50,
            time_running: 50,
            ..Page::default()
        }
    }

    fn read_once(page: Page, register: u64, cycles: u64) -> Option<[u64; 3]> {
        // SAFETY: the page is a local.
        unsafe { read_counter(&page, |index| if index == 2 { register } else { 0 }, || cycles) }
    }

    #[test]
    fn the_register_is_sign_extended_from_its_width() {
        assert_eq!(read_once(create_page(), 5, 0), Some([1005, 50, 50]));
        assert_eq!(read_once(create_page(), (1 << 48) - 5, 0), Some([995, 50, 50]));
    }

    #[test]
    fn the_time_since_the_last_update_is_added_in_128_bits() {
        let time_mult = 1 << 30;
        let time_shift = 31;
        let time_offset = 9u64.wrapping_sub(1 << 59);
        let page = Page {
            capabilities: HAS_RDPMC | HAS_TIME,
            time_running: 20,
            time_mult,
            time_shift,
            time_offset,
            ..create_page()
        };
        assert_eq!(read_once(page, 0, 1 << 60), Some([1000, 59, 29]));
    }

    #[test]
    fn an_unscheduled_or_unscalable_counter_needs_a_system_call() {
        for page in [
            Page { index: 0, ..create_page() },
            Page { capabilities: HAS_TIME, ..create_page() },
            Page { time_running: 20, ..create_page() },
        ] {
            assert_eq!(read_once(page, 5, 0), None);
        }
    }

    #[test]
    fn a_concurrent_update_restarts_the_read() {
        let page = Cell::new(create_page());
        let interrupted = |index| {
            page.set(Page { lock: 2, index: 1, offset: 2000, ..create_page() });
            u64::from(index) + 7
        };
        // SAFETY: the page is a local.
        assert_eq!(unsafe { read_counter(page.as_ptr(), interrupted, || 0) }, Some([2007, 50, 50]));
    }
}
