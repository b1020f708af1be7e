//! Keeps timer samples from deciding how a system call ends.

use iced_x86::Register;

use super::actions::swap_in_kernel;
use crate::registers::{ProgramState, Registers};
use crate::sys;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const MOV_EAX: u8 = 0xb8;
const INTERRUPTED: u64 = -libc::EINTR as u64;

/// Identifies a return with `EINTR`, by its instruction and stack pointers.
pub type Interruption = (u64, u64);

pub fn find_interruption(registers: &Registers) -> Option<Interruption> {
    // `syscall` leaves its return address in rcx.
    (registers.rax == INTERRUPTED && registers.rcx == registers.rip).then_some((registers.rip, registers.rsp))
}

/// Makes a system call again that only a timer sample interrupted. A CPU timer fires on the way back to user mode,
/// but `io_uring_enter` runs that work before it sleeps, and before Linux 5.9 it fired at any point of any call.
pub fn restart_interrupted_call(native: &ProgramState) -> Option<ProgramState> {
    let registers = &native.registers;
    let [opcode, a, b, c, d, instruction @ ..] = sys::read_value::<[u8; 7]>(registers.rip.wrapping_sub(7))?;
    if instruction != SYSCALL || sys::get_pending_signals() & !native.signal_mask != 0 {
        return None;
    }
    // The kernel has overwritten the call's number.
    let number = match u32::from_le_bytes([a, b, c, d]) {
        number @ ..1024 if opcode == MOV_EAX => i64::from(number),
        _ if is_io_uring_wait(registers) => libc::SYS_io_uring_enter,
        _ => return None,
    };
    // These have had their effect when they return `EINTR`.
    let registers = Registers { rax: number as u64, rip: registers.rip - 2, ..*registers };
    (![libc::SYS_close, libc::SYS_connect].contains(&number)).then_some(ProgramState { registers, ..*native })
}

fn is_io_uring_wait(registers: &Registers) -> bool {
    const GET_EVENTS: u32 = 1;
    const REGISTERED_RING: u32 = 1 << 4;
    const KNOWN_FLAGS: u32 = 0xff;
    let flags = registers[Register::R10] as u32;
    let is_ring = || {
        let link = format_args!("/proc/thread-self/fd/{}", registers.rdi as u32);
        sys::read_link(link, &mut [0; 32]) == Some(b"anon_inode:[io_uring]")
    };
    flags & GET_EVENTS != 0 && flags <= KNOWN_FLAGS && (flags & REGISTERED_RING != 0 && registers.rdi < 16 || is_ring())
}

/// The kernel restarts a system call or not by the first signal that it delivers. When a timer sample
/// gets ahead of a signal that should interrupt the call, this interrupts it.
pub fn undo_wrong_restart(signal_number: i32, registers: &mut Registers) {
    use libc::*;
    // Others, such as `fork`, restart whatever the handler asks for.
    let is_interruptible = match registers.get_system_call() {
        (libc::SYS_futex, [_, operation, ..]) => [FUTEX_WAIT, FUTEX_WAIT_BITSET].contains(&(operation as i32 & 0x7f)),
        (number, _) => [
            [SYS_read, SYS_readv, SYS_write, SYS_writev, SYS_ioctl, SYS_open, SYS_openat, SYS_wait4, SYS_waitid],
            [
                SYS_accept,
                SYS_accept4,
                SYS_connect,
                SYS_recvfrom,
                SYS_recvmsg,
                SYS_recvmmsg,
                SYS_sendto,
                SYS_sendmsg,
                SYS_sendmmsg,
            ],
            [
                SYS_flock,
                SYS_fcntl,
                SYS_splice,
                SYS_tee,
                SYS_sendfile,
                SYS_mq_timedreceive,
                SYS_mq_timedsend,
                SYS_getrandom,
                SYS_futex_waitv,
            ],
        ]
        .as_flattened()
        .contains(&number),
    };
    let is_rewound = registers.rcx == registers.rip + 2 && registers[Register::R11] == registers.flags;
    if is_rewound
        && is_interruptible
        && swap_in_kernel(signal_number, None).is_ok_and(|action| !action.has_flag(SA_RESTART))
    {
        registers.rip = registers.rcx;
        registers.rax = INTERRUPTED;
    }
}
