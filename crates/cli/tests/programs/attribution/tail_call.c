// GCC turns the copy loop into a tail call of memcpy.
#include <stdio.h>
#include <time.h>
enum { N = 4000000 };
static double source[N], target[N];

int main(void) {
  long ticks = 0;
  for (long n = 0; n < N; n++) source[n] = n;
  for (int step = 0; step < 100; step++) {
    ticks -= clock(); // @before
#pragma omp parallel for num_threads(2)
    for (long n = 0; n < N; n++)
      target[n] = source[n]; // @copy
    ticks += clock();
  }
  printf("%g %d\n", target[9], ticks >= 0);
}
