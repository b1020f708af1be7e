// One loop, reached through five calls, over an array from a wrapper of malloc.
#include <stdlib.h>

#define COUNT (1 << 18)
#define OPAQUE __attribute__((noipa))

OPAQUE static void *xcalloc(size_t count, size_t size) {
    void *block = calloc(count, size);
    if (!block) abort();
    return block;
}

static inline void sweep_grid(double *values) {
    for (int index = 0; index < COUNT; index++) values[index] = values[index] / 3 + 1;
}

OPAQUE static void relax_grid(double *values) { sweep_grid(values); }
OPAQUE static void smooth_grid(double *values) { relax_grid(values); }
OPAQUE static void run_cycle(double *values) { smooth_grid(values); }
OPAQUE static void solve_system(double *values) { run_cycle(values); }

int main(int argc, char **argv) {
    double *values = xcalloc(COUNT, sizeof(double));
    for (int step = atoi(argv[1]); step > 0; step--) solve_system(values);
    return argc != 2;
}
