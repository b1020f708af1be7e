//! A program can overwrite its agent's messages, and a raw recording keeps them. No message may crash the driver.

use std::time::Duration;

use iced_x86::{Decoder, DecoderOptions};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stridescope_analysis::coherence::Model;
use stridescope_analysis::event::{Event, Message, ThreadId};
use stridescope_analysis::{CounterPlan, Driver, GpuMode, GpuSettings, RunStatus, Settings};
use stridescope_profile::{Profile, Run};
use stridescope_protocol::counter_table::{LaneSite, RegionTotals, ThreadTotals};
use stridescope_protocol::gpu::{Activities, Activity, CalleeLocated, KernelCounted, SiteCounts, Started, Warp, Warps};
use stridescope_protocol::message::{
    self, BlockDecoded, Burst, CodeCopied, Frame, HeapChanged, Message as _, ModuleLoaded, OffloadText, Offloaded,
    Overflowed, RegionNamed, Sample,
};
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{FileSystem, ProgramKind, UserCode};
use stridescope_x86::plan::{Planner, RecordHeader};
use zerocopy::{FromBytes, IntoBytes};

const PROCESS: u32 = 1;

/// The machine code of the blocks, by number.
const BLOCKS: [&[u8]; 7] = [
    // rep stosb
    &[0xf3, 0xaa],
    // mov rax, [rdi + 8 * rcx]; add [rsi + 8], rax; mov [rsi + 16], rax
    &[0x48, 0x8b, 0x04, 0xcf, 0x48, 0x01, 0x46, 0x08, 0x48, 0x89, 0x46, 0x10],
    // movups xmm0, [rdi]; movups [rsi], xmm0
    &[0x0f, 0x10, 0x07, 0x0f, 0x11, 0x06],
    // vgatherdpd ymm0, [rdi + 8 * xmm1], ymm2
    &[0xc4, 0xe2, 0xed, 0x92, 0x04, 0xcf],
    // vmovupd zmm0 {k1}, [rdi]
    &[0x62, 0xf1, 0xfd, 0x49, 0x10, 0x07],
    // inc dword [rip]; call rax
    &[0xff, 0x05, 0, 0, 0, 0, 0xff, 0xd0],
    // ret
    &[0xc3],
];
const REP_BLOCK: usize = 0;
const COPY_BLOCK: usize = 2;
const RETURN_BLOCK: usize = 6;

fn create_settings() -> Settings {
    Settings {
        run: Run::default(),
        started_nanoseconds: 0,
        program: "program".to_owned(),
        program_kind: ProgramKind::Ordinary,
        is_exact: true,
        coherence: Some(Model { granule_bytes: 64, threads_per_agent: std::num::NonZero::<u32>::MIN }),
        delay: Duration::ZERO,
        duration: None,
        user_code: UserCode::default(),
        only_region: None,
        counters: CounterPlan::default(),
        gpu: None,
    }
}

fn encode_message<T: message::Message>(fixed: &T, tail: &[u64]) -> Vec<u64> {
    [<[u64]>::ref_from_bytes(fixed.as_bytes()).unwrap(), tail].concat()
}

/// A driver with one process, which has two threads and has emitted `BLOCKS`.
fn create_driver(settings: Settings) -> Driver {
    let mut driver = Driver::new(settings, FileSystem::new_replaying(), None);
    driver.add_event(PROCESS, &Event::ProcessStarted { pid: 10 }).unwrap();
    for number in 0..2 {
        driver.add_event(PROCESS, &Event::ThreadStarted { thread: ThreadId(number), number, tid: number }).unwrap();
    }
    for machine_code in BLOCKS {
        let mut tail = [0u64; 2];
        tail.as_mut_bytes()[..machine_code.len()].copy_from_slice(machine_code);
        let body = &encode_message(&BlockDecoded { start: 0x1000, code_bytes: machine_code.len() as u64 }, &tail);
        let kind = BlockDecoded::KIND;
        driver.add_event(PROCESS, &Event::Metadata(Message { kind, body })).unwrap();
    }
    driver
}

/// A record of `block` with a valid header. Its other words come from `registers`, repeated as needed.
fn encode_record(block: usize, registers: &[u64]) -> Vec<u64> {
    let mut planner = Planner::default();
    planner.start_block();
    for instruction in Decoder::with_ip(64, BLOCKS[block], 0x1000, DecoderOptions::NONE) {
        assert!(planner.push_if(&instruction, |_| true));
    }
    let word_count = planner.get_plan().words;
    let header = u64::from(RecordHeader::encode_low_half(block as u32, word_count));
    std::iter::once(header).chain(registers.iter().copied().cycle()).take(word_count.into()).collect()
}

fn add_burst(driver: &mut Driver, thread: u32, burst: &Burst, records: &[u64]) -> Result<(), CorruptData> {
    let message = Message { kind: Burst::KIND, body: &encode_message(burst, records) };
    driver.add_event(PROCESS, &Event::Burst { thread: ThreadId(thread), thread_pointer: 0, message })
}

fn finish_run(mut driver: Driver) -> Profile {
    driver.add_event(PROCESS, &Event::HeapAdvanced { generation: u64::MAX }).unwrap();
    driver.add_event(PROCESS, &Event::ProcessEnded { is_complete: true }).unwrap();
    driver.build_profile(&RunStatus::default())
}

/// Mostly small values, which are valid kinds and ids, and the boundaries of the integer types.
fn generate_word() -> impl Strategy<Value = u64> {
    let boundary = (prop::sample::select(vec![0, 1 << 32, 1 << 47, 1 << 62, 1 << 63]), -9i64..9)
        .prop_map(|(base, offset)| u64::wrapping_add_signed(base, offset));
    prop_oneof![4 => 0u64..3, 2 => 0u64..9, 3 => boundary, 1 => any::<u64>()]
}

/// All kinds but those of forks, blocks and bursts.
fn list_message_kinds() -> Vec<u32> {
    let mut kinds = vec![ModuleLoaded::KIND, HeapChanged::KIND, Sample::KIND];
    kinds.extend(CodeCopied::KIND..=Overflowed::KIND);
    kinds.extend(Started::KIND..=CalleeLocated::KIND);
    kinds.extend([LaneSite::KIND, ThreadTotals::KIND, RegionTotals::KIND]);
    kinds
}

/// The word count of a message's body: its fixed part and a whole number of the records in its tail.
fn get_body_length(kind: u32, tail_record_count: usize) -> usize {
    let (fixed_words, record_words) = match kind {
        HeapChanged::KIND => (HeapChanged::WORDS, Frame::WORDS),
        Sample::KIND => (Sample::WORDS, Frame::WORDS),
        Offloaded::KIND => (Offloaded::WORDS, Frame::WORDS),
        RegionNamed::KIND => (RegionNamed::WORDS, Frame::WORDS),
        Activities::KIND => (Activities::WORDS, size_of::<Activity>() / 8),
        KernelCounted::KIND => (KernelCounted::WORDS, size_of::<SiteCounts>() / 8),
        Warps::KIND => (Warps::WORDS, size_of::<Warp>() / 8),
        _ => (16, 1),
    };
    fixed_words + tail_record_count * record_words
}

fn generate_message(kinds: Vec<u32>) -> impl Strategy<Value = (u32, Vec<u64>)> {
    (prop::sample::select(kinds), 0usize..3).prop_flat_map(|(kind, tail_record_count)| {
        (Just(kind), prop::collection::vec(generate_word(), get_body_length(kind, tail_record_count)))
    })
}

/// The records of a loop: each word of each record differs from that of the previous one by a constant.
fn generate_loop() -> impl Strategy<Value = Vec<u64>> {
    let registers = prop::array::uniform3((generate_word(), generate_word()));
    (REP_BLOCK + 1..BLOCKS.len(), registers, 1u64..40).prop_map(|(block, registers, iteration_count)| {
        let encode_iteration = |iteration: u64| {
            encode_record(block, &registers.map(|(start, stride)| start.wrapping_add(stride.wrapping_mul(iteration))))
        };
        (0..iteration_count).flat_map(encode_iteration).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    })]

    #[test]
    fn bursts_with_any_addresses_give_streams(
        is_exact: bool,
        heap_changes in prop::collection::vec(generate_message(vec![HeapChanged::KIND]), 0..8),
        bursts in prop::collection::vec(
            (0u32..2, prop::array::uniform::<_, { size_of::<Burst>() / 8 }>(generate_word()), prop::collection::vec(generate_loop(), 1..4)),
            1..8,
        ),
    ) {
        let mut driver = create_driver(Settings { is_exact, ..create_settings() });
        for (kind, body) in &heap_changes {
            driver.add_event(PROCESS, &Event::Metadata(Message { kind: *kind, body })).unwrap();
        }
        driver.add_event(PROCESS, &Event::HeapAdvanced { generation: u64::MAX }).unwrap();
        for (thread, words, loops) in bursts {
            let burst = Burst { frame_count: 0, has_snapshot: 0, truncated_after: 0, ..zerocopy::transmute!(words) };
            add_burst(&mut driver, thread, &burst, &loops.concat()).unwrap();
        }
        add_burst(&mut driver, 0, &Burst::default(), &encode_record(RETURN_BLOCK, &[0])).unwrap();
        prop_assert!(!finish_run(driver).streams.is_empty());
    }

    #[test]
    fn any_messages_give_a_profile(
        is_timeline: bool,
        messages in prop::collection::vec(generate_message(list_message_kinds()), 1..120),
    ) {
        let mode = if is_timeline { GpuMode::Timeline } else { GpuMode::Access };
        let gpu = GpuSettings { mode, is_exact: true, kernels: None };
        let mut driver = create_driver(Settings { gpu: Some(gpu), ..create_settings() });
        let mut counter_table = Vec::new();
        for (kind, body) in &messages {
            let message = Message { kind: *kind, body };
            let event = match *kind {
                Sample::KIND | Overflowed::KIND => {
                    Event::Sample { thread: ThreadId(0), has_user_timer: body[0] == 0, message }
                }
                OffloadText::KIND | Offloaded::KIND | Started::KIND..=CalleeLocated::KIND => Event::Device(message),
                LaneSite::KIND.. => {
                    counter_table.push((body.len() as u64) << 32 | u64::from(*kind));
                    counter_table.extend(body);
                    Event::CounterTable { cycles_per_nanosecond: 2.0, words: &counter_table }
                }
                _ => Event::Metadata(message),
            };
            driver.add_event(PROCESS, &event).unwrap();
        }
        prop_assert_eq!(finish_run(driver).runs[0].threads, 2);
    }
}

#[test]
fn a_second_start_of_a_process_is_rejected() {
    let mut driver = create_driver(create_settings());
    add_burst(&mut driver, 0, &Burst::default(), &encode_record(COPY_BLOCK, &[0x2000])).unwrap();
    assert!(driver.add_event(PROCESS, &Event::ProcessStarted { pid: 11 }).is_err());
    assert_eq!(finish_run(driver).streams.len(), 2);
}

#[test]
fn the_coherence_model_rejects_a_huge_rep_count_outside_any_object() {
    let burst = Burst { epoch: 1, ..Burst::default() };
    // The record has the address, and the count before and after. The first two are equal here, and the last is 0.
    let encode_rep = |byte_count| encode_record(REP_BLOCK, &[byte_count, byte_count, 0]);
    let mut driver = create_driver(create_settings());
    add_burst(&mut driver, 0, &burst, &encode_rep(4096)).unwrap();
    assert!(add_burst(&mut driver, 0, &burst, &encode_rep(1 << 29)).is_err());
    assert_eq!(finish_run(driver).faults.iter().map(|row| row.count).sum::<u64>(), 4096 / 64);
}
