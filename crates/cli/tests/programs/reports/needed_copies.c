/* The host and the device both change the array in each step, so a data region would save only its allocation. */
#include <stdlib.h>

enum { N = 16000 };

int main(void) {
  double *weights = calloc(N, sizeof *weights);
  for (int step = 0; step < 20; step++) {
#pragma omp target map(tofrom: weights[0:N])
    for (int i = 0; i < N; i++) weights[i] += i;
    weights[1] += 1;
  }
}
