// Call stacks of several shapes. Each piece of work takes a fixed CPU time, whatever the machine's load.
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define OPAQUE __attribute__((noinline))
#define KEEP_FRAME() __asm__ volatile("" ::: "memory")

static double seconds;
static volatile double sink;

static double read_cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline __attribute__((always_inline)) void divide_values(void) { // @inlined
    for (int index = 0; index < 20000; index++) sink = sink / 3 + 1;
}

OPAQUE void compute(double duration) { // @compute
    // On a busy machine, a thread that reads its clock more often than the kernel ticks can evade timer samples.
    int batch_size = duration < 0.05 ? 1 : 30;
    for (double end = read_cpu_seconds() + duration; read_cpu_seconds() < end;)
        for (int batch = 0; batch < batch_size; batch++) divide_values();
}

OPAQUE void fill_buffer(double duration) {
    static char buffer[1 << 22];
    void *(*volatile fill)(void *, int, size_t) = memset;
    for (double end = read_cpu_seconds() + duration; read_cpu_seconds() < end;) fill(buffer, 1, sizeof buffer);
}

OPAQUE void recurse(int depth) {
    if (depth > 0) recurse(depth - 1);
    else compute(seconds);
    KEEP_FRAME();
}

// Its frame is larger than the copy of the stack in a perf sample.
OPAQUE void wake_periodically(void) {
    volatile char frame[64 << 10];
    frame[0] = 0;
    for (int step = 0; step < 150; step++) {
        recurse(40);
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    }
}

OPAQUE void run_region(double duration) { // @run_region
#pragma omp parallel num_threads(2)
    {
        compute(duration);
        KEEP_FRAME();
    }
    KEEP_FRAME();
}

OPAQUE void run_short(void) {
    run_region(seconds);
    KEEP_FRAME();
}

OPAQUE void run_long(void) {
    run_region(3 * seconds);
    KEEP_FRAME();
}

OPAQUE void run_nested(void) {
#pragma omp parallel num_threads(2)
    {
        run_region(seconds);
        KEEP_FRAME();
    }
    KEEP_FRAME();
}

OPAQUE void create_tasks(void) { // @create_tasks
    for (int task = 0; task < 8; task++) {
#pragma omp task
        {
            compute(seconds / 2);
            KEEP_FRAME();
        }
    }
}

OPAQUE void run_tasks(void) {
#pragma omp parallel num_threads(2)
#pragma omp single nowait
    create_tasks();
    KEEP_FRAME();
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    seconds = atof(argv[2]);
    if (!strcmp(argv[1], "serial")) {
        compute(seconds);
        fill_buffer(seconds);
        recurse(100);
    } else if (!strcmp(argv[1], "deep")) {
        recurse(10000);
    } else if (!strcmp(argv[1], "deeper")) {
        recurse(40000);
    } else if (!strcmp(argv[1], "periodic")) {
        wake_periodically();
    } else {
        run_short();
        run_long();
        run_nested();
        run_tasks();
    }
    return 0;
}
