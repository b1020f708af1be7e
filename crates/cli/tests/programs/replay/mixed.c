/* One case for each kind of event. Usage: mixed CASE ROUNDS. Built with -fopenmp -foffload=disable. */
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIDE = 1024 };

static volatile long counters[8] __attribute__((aligned(64)));

static __attribute__((noinline)) double sum_columns(const double *matrix) {
    double sum = 0;
    for (int column = 0; column < SIDE; column++)
        for (int row = 0; row < SIDE; row++)
            sum += matrix[row * SIDE + column]; /* @strided */
    return sum;
}

static __attribute__((noinline)) void count_in_threads(long iteration_count) {
#pragma omp parallel num_threads(2)
    {
        volatile long *counter = &counters[omp_get_thread_num()];
        for (long i = 0; i < iteration_count; i++)
            ++*counter;
    }
}

static __attribute__((noinline)) void scale_on_device(double *values) {
#pragma omp target map(tofrom : values[0 : SIDE])
    for (int i = 0; i < SIDE; i++)
        values[i] += 1;
}

int main(int argc, char **argv) {
    double *matrix = malloc(SIDE * SIDE * sizeof *matrix), sum = 0;
    for (int i = 0; i < SIDE * SIDE; i++)
        matrix[i] = i;
    if (!strcmp(argv[1], "fork") && fork() > 0)
        wait(NULL);
    for (int round = atoi(argv[2]); round > 0; round--) {
        if (!strcmp(argv[1], "threads"))
            count_in_threads(1000000);
        else if (!strcmp(argv[1], "offload"))
            scale_on_device(matrix);
        else
            sum += sum_columns(matrix);
        __asm__ volatile("" ::: "memory");
    }
    if (!strcmp(argv[1], "crash"))
        abort();
    return sum < 0;
}
