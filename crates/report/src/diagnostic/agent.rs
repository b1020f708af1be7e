//! The messages of diagnostics about limits of the agent in the profiled process.

use stridescope_profile::diagnostic::AgentDiagnostic;

pub fn render_message(diagnostic: &AgentDiagnostic) -> String {
    use AgentDiagnostic::*;
    match diagnostic {
        NoThreadSlot => {
            "Some threads or processes were not measured: too many ran at once, or memory for them could not \
             be allocated."
                .into()
        }
        NoTimer => "Some threads were not sampled: the kernel denied a CPU timer. Raise `ulimit -i`.".into(),
        NoCodeCache => {
            "Accesses were not measured in some code: memory for its translation was denied, by `ulimit -v` or \
             a security policy."
                .into()
        }
        CodeCacheFull => {
            "Accesses were not measured in code that first ran after the 128 MiB code cache was full.".into()
        }
        GeneratedCode => {
            "Accesses were not measured in code that is writable or has no file, such as a JIT compiler's. It \
             ran natively."
                .into()
        }
        UnknownInstruction => {
            "Accesses were not measured after instructions that cannot be translated, until the next timer \
             sample."
                .into()
        }
        UntrackedRegions => "Some regions were not measured, as they ran on untracked threads.".into(),
        NoModuleList => {
            "Some code could not be identified, because the loader's list of libraries could not be read.".into()
        }
        AgentOutOfMemory => {
            "Recording stopped early in a process that ran out of memory, as under `ulimit -v`. It continued \
             natively."
                .into()
        }
        ControlBlockInUse => {
            "Some threads were not measured: another library uses the part of glibc's thread control block \
             that stridescope needs."
                .into()
        }
        Seccomp => "Recording stopped in a process when it installed a seccomp policy. It and its children continued \
             natively."
            .into(),
        TrapFlag => "Accesses were not measured while the program single-stepped itself with the trap flag.".into(),
        RestartableSequence => {
            "Accesses were not measured in restartable sequences (rseq), which must run natively, or after \
             them until the next timer sample."
                .into()
        }
        ApxInstruction => {
            "Accesses were not measured in or after Intel APX instructions, which cannot be translated. Build \
             with -mno-apxf to measure them."
                .into()
        }
        UnwrappedHandler => {
            "Accesses were not measured while a fault handler was installed by a raw system call or an \
             RTLD_DEEPBIND library."
                .into()
        }
        UntrackedThread => {
            "Threads that glibc started itself, as for SIGEV_THREAD or POSIX AIO, or that a raw clone started, \
             were not measured. No count is marked exact."
                .into()
        }
        AgentPanic { message } => format!(
            "Recording stopped early in a process, which continued natively, because of a bug in stridescope: \
             {}",
            message.replace('\n', " ")
        ),
    }
}
