/* Signal masks, stacks, traps and interrupted calls. Usage: SCENARIO */
#include "../hazards/work.h"
#include <linux/io_uring.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <ucontext.h>

extern char __executable_start[], etext[];
static volatile int delivery_count;

static void print_mask(int signal, siginfo_t *info, void *context) {
    uint64_t mask;
    CHECK(syscall(SYS_rt_sigprocmask, SIG_BLOCK, NULL, &mask, sizeof mask) == 0);
    printf("%d: %lx %lx\n", signal, mask, *(uint64_t *)&((ucontext_t *)context)->uc_sigmask);
}

/* Several signals are pending at once, so the kernel stacks their frames. */
static void wait_with_masks(void) {
    sigset_t blocked, waiting;
    sigfillset(&blocked);
    sigemptyset(&waiting);
    sigaddset(&waiting, SIGWINCH);
    int signals[] = {SIGHUP, SIGUSR1, SIGUSR2, SIGRTMIN, SIGRTMIN + 1}, epoll = epoll_create1(0);
    for (int index = 0; index < 5; index++)
        install_handler(signals[index], print_mask, index == 1 ? SA_NODEFER : 0);
    CHECK(sigprocmask(SIG_SETMASK, &blocked, NULL) == 0);
    for (int round = 0; round < 20; round++) {
        consume_cpu(2);
        for (int index = 0; index <= round % 5; index++)
            raise(signals[index]);
        int result = round % 4 == 0   ? sigsuspend(&waiting)
                     : round % 4 == 1 ? pselect(0, NULL, NULL, NULL, NULL, &waiting)
                     : round % 4 == 2 ? ppoll(NULL, 0, NULL, &waiting)
                                      : epoll_pwait(epoll, &(struct epoll_event){0}, 1, -1, &waiting);
        CHECK(result == -1 && errno == EINTR);
        puts("returned");
    }
}

static ucontext_t scheduler, fibers[4];
static volatile int current_fiber, is_finished[4];

/* It starts with the signal blocked, as swapcontext sets the mask before it has switched. */
static void run_fiber(int index) {
    sigset_t no_signals = {0};
    sigprocmask(SIG_SETMASK, &no_signals, NULL);
    for (int round = 0; round < 3000; round++)
        CHECK(sweep_cells() > 0);
    for (is_finished[index] = 1;;) {
    }
}

static void preempt_fiber(int signal, siginfo_t *info, void *context) {
    swapcontext(&fibers[current_fiber], &scheduler);
}

/* With SA_ONSTACK and no alternate stack, the kernel uses the interrupted stack. */
static void preempt_fibers(void) {
    sigset_t alarm_set = {0};
    sigaddset(&alarm_set, SIGALRM);
    sigprocmask(SIG_BLOCK, &alarm_set, NULL);
    install_handler(SIGALRM, preempt_fiber, SA_ONSTACK);
    for (int index = 0; index < 4; index++) {
        getcontext(&fibers[index]);
        fibers[index].uc_stack = (stack_t){malloc(65536), 0, 65536};
        makecontext(&fibers[index], (void (*)(void))run_fiber, 1, index);
    }
    set_alarm_interval(2000);
    while (!(is_finished[0] && is_finished[1] && is_finished[2] && is_finished[3]))
        for (current_fiber = 0; current_fiber < 4; current_fiber++)
            swapcontext(&scheduler, &fibers[current_fiber]);
}

static void count_in_program(int signal, siginfo_t *info, void *context) {
    char *rip = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    delivery_count += __executable_start <= rip && rip < etext;
}

static void run_single_stepped(void) {
    install_handler(SIGTRAP, count_in_program, 0);
    free(malloc(1 << 22));
    for (int round = 0; round < 5; round++) {
        consume_cpu(5);
        __asm__ volatile("pushf\n orl $256, (%%rsp)\n popf" ::: "memory", "cc");
        for (volatile int index = 0; index < 200; index++) {
        }
        void *volatile block = malloc(1 << 22);
        free(block);
        __asm__ volatile("pushf\n andl $~256, (%%rsp)\n popf" ::: "memory", "cc");
    }
    printf("%d steps\n", delivery_count);
}

static void wait_for_ring(void) {
    struct io_uring_params parameters = {0};
    int ring = syscall(SYS_io_uring_setup, 8, &parameters);
    if (ring < 0 || !(parameters.features & IORING_FEAT_EXT_ARG))
        exit(77);
    struct __kernel_timespec timeout = {0, 1000};
    struct io_uring_getevents_arg argument = {.ts = (long)&timeout};
    for (int round = 0; round < 20000; round++) {
        int flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG;
        CHECK(syscall(SYS_io_uring_enter, ring, 0, 1, flags, &argument, sizeof argument) == -1 && errno == ETIME);
    }
}

/* Before Linux 5.9 a CPU timer could fire inside any call. This sends the signal that such a timer would. */
static void *send_timer_signal(void *main_tid) {
    usleep(50000);
    siginfo_t info = {.si_signo = 32, .si_code = SI_TIMER};
    if (getenv("STRIDESCOPE_SESSION"))
        CHECK(syscall(SYS_rt_tgsigqueueinfo, getpid(), (long)main_tid, 32, &info) == 0);
    return NULL;
}

static void sleep_through_timer_signal(void) {
    pthread_t thread;
    long result;
    CHECK(pthread_create(&thread, NULL, send_timer_signal, (void *)(long)getpid()) == 0);
    __asm__ volatile("mov %1, %%eax\n syscall" : "=a"(result) : "i"(SYS_poll), "D"(0), "S"(0), "d"(200) : "rcx", "r11");
    CHECK(result == 0 && pthread_join(thread, NULL) == 0);
}

static void count_delivery(int signal, siginfo_t *info, void *context) {
    delivery_count++;
}

/* A timer sample and the program's own signal are pending as the call unblocks both, and the sample comes first. */
static void suspend_with_timer_signal(void) {
    uint64_t all = -1, none = 0;
    long result;
    install_handler(SIGPROF, count_delivery, SA_RESTART);
    CHECK(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, sizeof all) == 0 && kill(getpid(), SIGPROF) == 0);
    send_timer_signal((void *)(long)getpid());
    __asm__ volatile("mov %1, %%eax\n syscall" : "=a"(result) : "i"(SYS_rt_sigsuspend), "D"(&none), "S"(8) : "rcx", "r11", "memory");
    CHECK(result == -EINTR && delivery_count == 1);
}

static volatile int is_sweeping;

static void check_context(int signal, siginfo_t *info, void *context) {
    char *rip = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    CHECK(!is_sweeping || (__executable_start <= rip && rip < etext));
}

/* As a Go or an RTLD_DEEPBIND library would, it installs a handler with a raw system call. */
static void use_raw_handler(void) {
    struct { void *handler; long flags; void *restorer; long mask; } action;
    install_handler(SIGUSR1, check_context, SA_RESTART);
    struct sigaction libc_action;
    CHECK(sigaction(SIGUSR1, NULL, &libc_action) == 0);
    action = (typeof(action)){check_context, (unsigned)libc_action.sa_flags, libc_action.sa_restorer, 0};
    CHECK(syscall(SYS_rt_sigaction, SIGALRM, &action, NULL, 8) == 0);
    set_alarm_interval(200);
    is_sweeping = 1;
    for (int round = 0; round < 30000; round++)
        CHECK(sweep_cells() > 0);
    is_sweeping = 0;
}

int main(int argc, char **argv) {
    const char *names[] = {"masks", "fibers", "step", "io_uring", "sleep", "suspend", "raw"};
    void (*scenarios[])(void) = {wait_with_masks, preempt_fibers, run_single_stepped, wait_for_ring, sleep_through_timer_signal, suspend_with_timer_signal, use_raw_handler};
    for (int index = 0; index < 7; index++)
        if (!strcmp(argv[1], names[index]))
            return scenarios[index](), 0;
    return 2;
}
