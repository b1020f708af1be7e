// The findings name arrays from one wrapper, and fields that an inlined wrapper updates atomically.
#include <cstdio>
#include <cstdlib>

template <class T> struct Buffer {
  T *items;
  void reserve(int count) { items = new T[count](); }
};
struct Stats { long hits, misses; };
template <class T> inline void increment(T &counter) { __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }

__attribute__((noipa)) double *get_zeros(int count) {
  return (double *)calloc(count, sizeof(double)); // @wrapper
}

void count_events() {
  Buffer<Stats> stats;
  stats.reserve(1); // @stats
#pragma omp parallel for num_threads(2)
  for (long n = 0; n < 300000; n++) {
    if (n % 3) increment(stats.items[0].hits); // @hits
    else increment(stats.items[0].misses); // @misses
  }
  printf("%ld\n", stats.items[0].hits);
}

void count_on_stack() {
  volatile long totals[2] __attribute__((aligned(16))) = {};
#pragma omp parallel for num_threads(2)
  for (int thread = 0; thread < 2; thread++)
    for (long n = 0; n < 300000; n++) totals[thread] += n; // @totals
  printf("%ld\n", totals[0]);
}

void transpose() {
  const int n = 1000;
  double *input = get_zeros(n * n); // @input
  double *output = get_zeros(n * n); // @output
  for (int i = 0; i < n; i++)
    for (int j = 0; j < n; j++) output[i * n + j] = input[j * n + i]; // @transpose
  printf("%g\n", output[77]);
}

int main(int, char **argv) { argv[1][0] == 'e' ? count_events() : argv[1][0] == 's' ? count_on_stack() : transpose(); }
