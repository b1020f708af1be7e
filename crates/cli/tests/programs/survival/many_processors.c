/* Preloaded, it simulates a node with 384 processors. The events of those that do not exist count nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    if (number == SYS_sched_getaffinity) {
        memset((void *)c, 0xff, 384 / 8);
        return 384 / 8;
    }
    long result = real(number, a, b, c, d, e, f);
    if (number != SYS_perf_event_open || result >= 0 || (int)c < 0)
        return result;
    struct perf_event_attr dummy = *(struct perf_event_attr *)a;
    dummy.config = PERF_COUNT_SW_DUMMY;
    return real(number, &dummy, b, 0, d, e);
}
