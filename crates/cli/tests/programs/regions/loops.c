#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static double iterate_recurrence(long rounds) {
    double x = 1;
    while (rounds--) x = x * 0.999 + 1 / x;
    return x;
}

/* Tasks start in pairs, so each thread runs half of them even if the other has a processor to itself. */
static void wait_for_paired_task(void) {
    static _Atomic int started_count;
    int paired_count = (++started_count + 1) / 2 * 2;
    while (started_count < paired_count) usleep(100);
}

int main(int argc, char **argv) {
    double sum = 0;
    for (int step = 0; step < 4; step++) {
#pragma omp parallel for reduction(+ : sum) num_threads(2) schedule(static) // @triangle
        for (long i = 0; i < 2000; i++) sum += iterate_recurrence(12 * i);
#pragma omp parallel for reduction(+ : sum) num_threads(2) schedule(static, 1) // @cyclic
        for (long i = 0; i < 2000; i++) sum += iterate_recurrence(6 * i);
#pragma omp parallel num_threads(2) // @tasks
#pragma omp single
        for (int task = 0; task < 50; task++) {
#pragma omp task
            if (wait_for_paired_task(), iterate_recurrence(200000) < 0) abort();
        }
    }
    printf("%.0f\n", sum);
}
