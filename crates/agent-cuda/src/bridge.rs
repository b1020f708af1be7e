//! Messages to the collector, with each call stack and failure sent once.

use alloc::borrow::ToOwned;
use alloc::collections::BTreeSet;
use alloc::string::String;
use alloc::vec::Vec;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use stridescope_protocol::gpu::{
    BRIDGE_SYMBOL, Bridge, Failed, FailedStage, KernelNamed, MAX_TAIL_BYTES, Setup, Stack, StackSeen,
};
use stridescope_protocol::message::{CodeAddress, Message};
use zerocopy::{Immutable, IntoBytes};

/// Later stacks go without their lines.
const MAX_STACKS: usize = 1 << 18;

/// The agent, and the process that it tracked. A forked child has the driver's state but cannot use it.
static BRIDGE: OnceLock<(&Bridge, u32)> = OnceLock::new();

pub fn connect_to_agent() -> Option<&'static Setup> {
    // SAFETY: only the agent exports this symbol, and it is never unloaded.
    let bridge = unsafe { libc::dlsym(libc::RTLD_DEFAULT, BRIDGE_SYMBOL.as_ptr()).cast::<Bridge>().as_ref() }?;
    (BRIDGE.get_or_init(|| (bridge, std::process::id())).0.get_setup)()
}

pub fn get_bridge() -> &'static Bridge {
    BRIDGE.wait().0
}

pub fn is_forked_child() -> bool {
    BRIDGE.wait().1 != std::process::id()
}

pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn send_message<M: Message>(message: &M, tail: &[u8]) {
    (get_bridge().send_message)(M::KIND, message.as_bytes(), tail);
}

/// Sends records as the tails of as many messages as they need.
pub fn send_records<M: Message, T: IntoBytes + Immutable>(records: &[T], mut message: impl FnMut(&[T]) -> M) {
    records.chunks(MAX_TAIL_BYTES / size_of::<T>()).for_each(|chunk| send_message(&message(chunk), chunk.as_bytes()));
}

pub fn send_kernel_name(id: u64, name: &[u8]) {
    let name = &name[..name.len().min(MAX_TAIL_BYTES)];
    send_message(&KernelNamed { id, bytes: name.len() as u64 }, name);
}

pub fn report_failure(stage: FailedStage, reason: &str) {
    static SENT: Mutex<BTreeSet<(FailedStage, String)>> = Mutex::new(BTreeSet::new());
    if lock_mutex(&SENT).insert((stage, reason.to_owned())) {
        send_message(&Failed { stage: stage as u64, bytes: reason.len() as u64 }, reason.as_bytes());
    }
}

/// The number of the calling thread's stack, or 0.
pub fn intern_stack() -> u64 {
    type Stacks = HashMap<Vec<CodeAddress>, u64, rapidhash::fast::RandomState>;
    static STACKS: LazyLock<Mutex<Stacks>> = LazyLock::new(Mutex::default);
    let mut stack = Stack::default();
    let (depth, region) = (get_bridge().unwind_stack)(&mut stack);
    // The innermost frame is always the plug-in's, so the region replaces it in the key.
    stack[0] = CodeAddress(region.into());
    let key = &stack[..depth.max(1)];
    let mut stacks = lock_mutex(&STACKS);
    if let Some(&number) = stacks.get(key) {
        return number;
    }
    let number = stacks.len() + 1;
    if number > MAX_STACKS {
        return 0;
    }
    send_message(&StackSeen { region: region.into() }, key[1..].as_bytes());
    *stacks.entry(key.to_vec()).or_insert(number as u64)
}
