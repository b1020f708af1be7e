/* Helpers of the test programs. Each program checks its own results, and has the same output in native and profiled runs. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), _exit(99)))

enum { CELLS = 4096 };
static long cells[CELLS];

static __attribute__((noinline, unused)) long sweep_cells(void) {
    long sum = 0;
    /* One line, so that every sample in the loop is attributed to it. */
    for (int i = 0; i < CELLS; i++) sum += ((volatile long *)cells)[i] + i; /* @sweep */
    return sum;
}

static __attribute__((unused)) long read_milliseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static __attribute__((unused)) long read_thread_milliseconds(void) {
    return read_milliseconds(CLOCK_THREAD_CPUTIME_ID);
}

/* Computes for `milliseconds` of CPU time, so that timer samples and bursts occur. It rarely reads its CPU clock: on a busy
   processor the kernel switches threads at that call, so a thread could run only between scheduler ticks. */
static __attribute__((unused)) void consume_cpu(long milliseconds) {
    long end = read_thread_milliseconds() + milliseconds;
    for (long remaining = milliseconds; remaining > 0; remaining = end - read_thread_milliseconds())
        for (long deadline = read_milliseconds(CLOCK_MONOTONIC) + remaining; read_milliseconds(CLOCK_MONOTONIC) < deadline;)
            for (int round = 0; round < 200; round++)
                CHECK(sweep_cells() == (long)CELLS * (CELLS - 1) / 2);
}

static __attribute__((unused)) void install_handler(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

/* Sends SIGALRM at this interval, or stops at 0. */
static __attribute__((unused)) void set_alarm_interval(long microseconds) {
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL) == 0);
}

static __attribute__((unused)) int wait_for_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}
