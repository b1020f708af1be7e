/* Each function makes one mistake with data clauses, or with `is_fixed` computes the same result without it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 4096, STEPS = 10, TINY_COUNT = 200 };

static void upload_duplicates(double *table, double *out, int is_fixed) {
#pragma omp target data map(tofrom: out[0:N])
#pragma omp target data map(to: table[0:N]) if(is_fixed)
  for (int step = 0; step < STEPS; step++) {
#pragma omp target teams distribute parallel for map(to: table[0:N]) // @duplicate
    for (int i = 0; i < N; i++) out[i] += table[i];
  }
}

static void copy_round_trips(double *state, int is_fixed) {
#pragma omp target data map(tofrom: state[0:N]) if(is_fixed)
  for (int step = 0; step < STEPS; step++) {
#pragma omp target teams distribute parallel for map(tofrom: state[0:N]) // @round_trip
    for (int i = 0; i < N; i++) state[i] += 1;
  }
}

static void upload_unused_data(double *table, double *out, int is_fixed) {
#pragma omp target enter data map(alloc: table[0:N])
  if (!is_fixed) {
#pragma omp target update to(table[0:N]) // @unused
  }
  table[7] = -1;
#pragma omp target update to(table[0:N])
#pragma omp target teams distribute parallel for map(from: out[0:N])
  for (int i = 0; i < N; i++) out[i] = 3 * table[i];
#pragma omp target exit data map(delete: table[0:N])
}

static void repeat_allocation(double *scratch, double *out, int is_fixed) {
#pragma omp target data map(tofrom: out[0:N])
#pragma omp target data map(alloc: scratch[0:N]) if(is_fixed)
  for (int step = 0; step < STEPS; step++) {
#pragma omp target teams distribute parallel for map(alloc: scratch[0:N]) // @allocation
    for (int i = 0; i < N; i++) scratch[i] = i, out[i] += scratch[i];
  }
}

static void upload_single_elements(double *table, double *out, int is_fixed) {
#pragma omp target data map(alloc: table[0:N])
  {
    for (int i = 0; i < TINY_COUNT && !is_fixed; i++) {
#pragma omp target update to(table[i:1]) // @tiny
    }
#pragma omp target update to(table[0:TINY_COUNT]) if(is_fixed)
#pragma omp target teams distribute parallel for map(from: out[0:TINY_COUNT])
    for (int i = 0; i < TINY_COUNT; i++) out[i] = 2 * table[i];
  }
}

/* No mistake: one element changes each step, a residual is downloaded, and a library gets a pointer. */
static void transfer_correctly(double *table, double *out) {
#pragma omp target data map(alloc: table[0:N]) map(tofrom: out[0:N])
  {
    for (int step = 0; step < 5 * STEPS; step++) {
      double residual = 0;
      table[(step * 977 + 13) % N] += 1e-9;
#pragma omp target update to(table[0:N])
#pragma omp target teams distribute parallel for reduction(+: residual) map(residual)
      for (int i = 0; i < N; i++) out[i] += table[i], residual += out[i];
      out[0] += 0 * residual;
    }
  }
  table[0] = 5;
#pragma omp target data map(to: table[0:N])
#pragma omp target data use_device_ptr(table)
  if (!table) puts("no pointer");
}

int main(int argc, char **argv) {
  double *table = malloc(N * sizeof *table), *out = malloc(N * sizeof *out);
  for (int i = 0; i < N; i++) table[i] = i + 1, out[i] = -i;
  const char *name = argv[1];
  int is_fixed = argc > 2;
  if (!strcmp(name, "duplicate")) upload_duplicates(table, out, is_fixed);
  if (!strcmp(name, "round_trip")) copy_round_trips(out, is_fixed);
  if (!strcmp(name, "unused")) upload_unused_data(table, out, is_fixed);
  if (!strcmp(name, "allocation")) repeat_allocation(table, out, is_fixed);
  if (!strcmp(name, "tiny")) upload_single_elements(table, out, is_fixed);
  if (!strcmp(name, "correct")) transfer_correctly(table, out);
  printf("%f\n", out[7]);
}
