/* Signals interrupt translated code. Handlers see the program's own addresses, unwind, longjmp and modify the context. */
#include "work.h"
#include <execinfo.h>
#include <setjmp.h>
#include <ucontext.h>

extern char __executable_start[], etext[], faulting[], resumed[], dividing[];
static sigjmp_buf jump_buffer;
static volatile int alarm_count, is_spinning, fault_count;
static void *caller;
static char *page;

static void on_alarm(int signal, siginfo_t *info, void *context) {
    if (!is_spinning)
        return;
    char *rip = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    CHECK(__executable_start <= rip && rip < etext);
    if (++alarm_count % 16 == 0) {
        void *frames[16];
        int depth = backtrace(frames, 16), found = 0;
        while (depth-- > 0)
            found |= frames[depth] == caller;
        CHECK(found);
        is_spinning = 0;
        siglongjmp(jump_buffer, 1);
    }
}

static __attribute__((noinline)) void spin_until_alarm(void) {
    caller = __builtin_return_address(0);
    for (is_spinning = 1;;)
        if (sweep_cells() != (long)CELLS * (CELLS - 1) / 2)
            __builtin_trap();
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(info->si_addr == page && registers[REG_RIP] == (greg_t)faulting && registers[REG_R11] == 11);
    if (++fault_count % 2) {
        mprotect(page, 4096, PROT_READ);
    } else {
        registers[REG_RAX] = 42;
        registers[REG_RIP] = (greg_t)resumed;
    }
}

static __attribute__((noinline, noclone)) long load_from_page(void) {
    long value;
    __asm__ volatile("mov $11, %%r11\n faulting: mov (%1), %0\n resumed:" : "=a"(value) : "r"(page) : "r11");
    return value;
}

static void on_division(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_addr == dividing);
    siglongjmp(jump_buffer, 1);
}

int main(void) {
    /* The first call loads a library, which is not safe in a handler. */
    backtrace(&caller, 1);
    install_handler(SIGALRM, on_alarm, SA_RESTART);
    set_alarm_interval(211);
    sigsetjmp(jump_buffer, 1);
    if (read_thread_milliseconds() < 200)
        spin_until_alarm();
    set_alarm_interval(0);

    page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    install_handler(SIGSEGV, on_fault, 0);
    while (read_thread_milliseconds() < 400) {
        mprotect(page, 4096, PROT_NONE);
        for (int round = 0; round < 5; round++)
            sweep_cells();
        long value = load_from_page();
        CHECK(value == (fault_count % 2 ? 0 : 42));
    }

    install_handler(SIGFPE, on_division, 0);
    if (!sigsetjmp(jump_buffer, 1))
        __asm__ volatile("xor %%ecx, %%ecx\n dividing: div %%ecx" ::: "rax", "rcx", "rdx");
    CHECK(alarm_count > 16 && fault_count > 16);
}
