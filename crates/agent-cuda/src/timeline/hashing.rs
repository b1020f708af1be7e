//! Hashes what is copied, on spare cores while the copy runs.

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{LazyLock, OnceLock};

use rapidhash::v3::rapidhash_v3;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::threads;

const CHUNK_BYTES: usize = 256 << 10;
const MAX_THREADS: usize = 8;

static POOL: OnceLock<Option<ThreadPool>> = OnceLock::new();
static THREADS: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

pub enum Hashing {
    Done(u64),
    Running(Receiver<u64>),
}

impl Hashing {
    /// # Safety
    /// The range can be read until [`Hashing::finish`] returns. Writes to it could only change the hash.
    pub unsafe fn start(address: u64, bytes: u64) -> Self {
        // SAFETY: the caller guarantees the validity of the range.
        let content: &'static [u8] = unsafe { core::slice::from_raw_parts(address as *const u8, bytes as usize) };
        let hash = |(index, chunk): (usize, &[u8])| rapidhash_v3(chunk).wrapping_mul(2 * index as u64 + 1);
        let Some(pool) = (content.len() > CHUNK_BYTES).then(get_pool).flatten() else {
            return Self::Done(content.chunks(CHUNK_BYTES).enumerate().map(hash).fold(0, u64::wrapping_add));
        };
        let (sender, receiver) = sync_channel(1);
        pool.spawn(move || {
            let _ = sender.send(content.par_chunks(CHUNK_BYTES).enumerate().map(hash).reduce(|| 0, u64::wrapping_add));
        });
        Self::Running(receiver)
    }

    pub fn finish(self) -> Option<u64> {
        match self {
            Self::Done(hash) => Some(hash),
            Self::Running(receiver) => receiver.recv().ok(),
        }
    }
}

/// A rank that is bound to one core gets no pool.
fn get_pool() -> Option<&'static ThreadPool> {
    let build = || {
        let builder =
            ThreadPoolBuilder::new().num_threads(Some(*THREADS - 1).filter(|&spare| spare > 0)?.min(MAX_THREADS));
        builder.spawn_handler(|thread| threads::spawn_thread(|| thread.run())).build().ok()
    };
    POOL.get_or_init(build).as_ref()
}
