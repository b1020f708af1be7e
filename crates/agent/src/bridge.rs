//! The table through which the CUDA plug-in reaches the agent.

use stridescope_protocol::gpu::{Bridge, Setup, Stack};

use crate::clean_call::make_clean_call;
use crate::collector::Priority;
use crate::{Process, sys};

#[unsafe(export_name = "stridescope_gpu_bridge")]
static BRIDGE: Bridge =
    Bridge { get_setup, is_capturing, unwind_stack, send_message, is_range_readable: sys::is_range_readable };

fn get_setup() -> Option<&'static Setup> {
    // A library's constructor can start the driver before the agent's has run.
    crate::start_agent();
    Some(&Process::get_current()?.collector.session.gpu)
}

fn is_capturing() -> bool {
    Process::get_inherited().is_some_and(|process| process.collector.is_capturing())
}

fn unwind_stack(stack: &mut Stack) -> (usize, u32) {
    let mut found = (0, 0);
    make_clean_call(|context| {
        let Some((thread, registers)) = context else { return };
        let frames = thread.unwinder.unwind_stack(thread.process, registers, &thread.stack);
        stack.iter_mut().zip(frames).for_each(|(address, frame)| *address = frame.code);
        found = (frames.len().min(stack.len()), thread.locals.regions.get_tag().0);
    });
    found
}

fn send_message(kind: u32, fixed: &[u8], tail: &[u8]) {
    if let Some(process) = Process::get_inherited() {
        // SAFETY: this makes the thread the ring's only writer.
        crate::interpose::with_ring_locked(process, |_| unsafe {
            process.collector.send_parts(&process.slot.samples, (kind, fixed, tail), Priority::Counted, || ());
        });
    }
}
