/* Offloading that a profiler could disturb: tasks, threads, a second device, and a partly unreadable range. */
#include <omp.h>
#include <stdio.h>
#include <sys/mman.h>

enum { N = 1 << 14, THREADS = 3, ROUNDS = 400 };
static double rows[THREADS][N];

int main(void) {
#pragma omp parallel num_threads(THREADS)
  for (int round = 0; round < ROUNDS; round++) {
    double *row = rows[omp_get_thread_num()];
#pragma omp target map(tofrom: row[0:N]) // @threads
    row[round] += 1;
  }

  double *row = rows[0];
#pragma omp target map(tofrom: row[0:N]) nowait depend(out: row[0]) // @task
  row[0] += 1;
#pragma omp taskwait

#ifdef __clang__
  void *first = omp_target_alloc(sizeof rows, 0), *second = omp_target_alloc(sizeof rows, 1);
  omp_target_memcpy(first, rows, sizeof rows, 0, 0, 0, omp_get_initial_device()); // @api
  omp_target_memcpy(second, first, sizeof rows, 0, 0, 1, 0); // @peer
  omp_target_free(first, 0), omp_target_free(second, 1);
#else
  char *half = mmap(0, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(half + (1 << 15), 1 << 15, PROT_NONE);
#pragma omp target map(tofrom: half[0:1 << 16]) // @half
  half[0] = 1;
#endif
  printf("%f %f\n", rows[0][0], rows[THREADS - 1][ROUNDS - 1]);
}
