//! Pins the layouts. A change that fails one of these tests needs a new `Header::CURRENT.version`.

use std::mem::offset_of;

use stridescope_protocol::counter_table::{LaneSite, RegionTotals, ThreadTotals};
use stridescope_protocol::message::{self, Message};
use stridescope_protocol::services::Services;
use stridescope_protocol::session::{Header, Session, Slot};
use stridescope_protocol::{counters, gpu};
use zerocopy::IntoBytes;

fn get_layout<M: Message>() -> (u32, usize) {
    (M::KIND, M::WORDS)
}

#[test]
fn the_session_starts_with_its_header() {
    assert_eq!(offset_of!(Session, header), 0);
    assert_eq!(Header::CURRENT.as_bytes(), b"STRDSCOP\x02\0\0\0\0\0\0\0");
}

#[test]
fn the_shared_file_keeps_its_layout() {
    assert_eq!([size_of::<counters::Setup>(), size_of::<gpu::Setup>()], [11_272, 12_291]);
    assert_eq!(
        [offset_of!(Session, counters), offset_of!(Session, states), size_of::<Session>()],
        [336, 23_899, 32_768]
    );
    assert_eq!(
        [offset_of!(Slot, regions), offset_of!(Slot, samples), offset_of!(Slot, messages), size_of::<Slot>()],
        [56, 262_208, 393_472, 1_445_888]
    );
}

#[test]
fn messages_keep_their_kinds_and_sizes() {
    assert_eq!(get_layout::<message::Forked>(), (1, 2));
    assert_eq!(get_layout::<message::ModuleLoaded>(), (2, 8));
    assert_eq!(get_layout::<message::BlockDecoded>(), (3, 2));
    assert_eq!(get_layout::<message::HeapChanged>(), (4, 5));
    assert_eq!(get_layout::<message::Sample>(), (5, 6));
    assert_eq!(get_layout::<message::Burst>(), (6, 19));
    assert_eq!(get_layout::<message::CodeCopied>(), (7, 2));
    assert_eq!(get_layout::<message::OffloadText>(), (8, 2));
    assert_eq!(get_layout::<message::Offloaded>(), (9, 12));
    assert_eq!(get_layout::<message::RegionNamed>(), (10, 2));
    assert_eq!(get_layout::<message::Overflowed>(), (11, 2));
    assert_eq!(get_layout::<ThreadTotals>(), (101, 4));
    assert_eq!(get_layout::<RegionTotals>(), (102, 10));
    assert_eq!(size_of::<message::Frame>(), 16);
}

#[test]
fn gpu_messages_keep_their_kinds_and_sizes() {
    assert_eq!(get_layout::<gpu::Started>(), (32, 1));
    assert_eq!(get_layout::<gpu::Failed>(), (33, 2));
    assert_eq!(get_layout::<gpu::StackSeen>(), (34, 1));
    assert_eq!(get_layout::<gpu::KernelNamed>(), (35, 2));
    assert_eq!(get_layout::<gpu::Called>(), (36, 9));
    assert_eq!(get_layout::<gpu::Hashed>(), (37, 2));
    assert_eq!(get_layout::<gpu::Activities>(), (38, 1));
    assert_eq!(get_layout::<gpu::ModuleChunk>(), (39, 2));
    assert_eq!(get_layout::<gpu::KernelChosen>(), (40, 4));
    assert_eq!(get_layout::<gpu::KernelCounted>(), (41, 3));
    assert_eq!(get_layout::<gpu::Warps>(), (42, 1));
    assert_eq!(get_layout::<gpu::CalleeLocated>(), (43, 4));
    assert_eq!([size_of::<gpu::Activity>(), size_of::<gpu::SiteCounts>(), size_of::<gpu::Warp>()], [80, 64, 288]);
}

/// No version protects these: they are compiled into programs that linked an earlier `libstridescope.a`.
#[test]
fn the_services_table_keeps_its_released_layout() {
    let offsets = [
        offset_of!(Services, register_lane_site),
        offset_of!(Services, get_thread_region),
        offset_of!(Services, begin_region),
        offset_of!(Services, end_region),
        offset_of!(Services, read_counters),
        offset_of!(Services, get_counter_name),
    ];
    assert_eq!(offsets, [0, 8, 16, 24, 32, 40]);
    assert_eq!(get_layout::<LaneSite>(), (100, 13));
}
