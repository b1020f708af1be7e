// Lookups that wait for a cache miss or a division, in functions that return soon after it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { N = 1 << 24 };
typedef struct { long key, value; } entry;

__attribute__((noinline)) long search_grid(const double *grid, long n, double key) {
  long lower = 0, upper = n - 1, length = upper - lower;
  while (length > 1) {
    long middle = lower + length / 2;
    if (grid[middle] > key) // @search
      upper = middle;
    else
      lower = middle;
    length = upper - lower;
  }
  return lower;
}

__attribute__((noinline)) long find_slot(const entry *table, long key) {
  unsigned long slot = key * 0x9e3779b97f4a7c15ul >> 41;
  while (table[slot].key != key) { // @probe
    if (!table[slot].key) return -1;
    slot = (slot + 1) & (N / 2 - 1);
  }
  return slot;
}

__attribute__((noinline)) long get_value(const entry *table, long key) {
  return table[key * 0x9e3779b97f4a7c15ul >> 41].value; // @get
}

__attribute__((noinline)) void count_hit(const entry *table, long key, long *hit_count) {
  if (table[key * 0x9e3779b97f4a7c15ul >> 41].key == key) // @count
    ++*hit_count;
}

__attribute__((noinline)) unsigned long find_bucket(unsigned long hash, unsigned long bucket_count) {
  return hash % bucket_count; // @modulo
}

int main(int argc, char **argv) {
  double *grid = malloc(N * 8);
  entry *table = (entry *)grid;
  long sum = 0;
  unsigned long seed = 1;
  if (!strcmp(argv[1], "search")) {
    for (long i = 0; i < N; i++) grid[i] = i;
    for (long i = 0; i < 400000; i++) sum += search_grid(grid, N, (seed = seed * 6364136223846793005ul + 1) >> 40);
  } else if (!strcmp(argv[1], "modulo")) {
    for (long i = 0; i < 40000000; i++) sum += find_bucket(~sum * 0x9e3779b97f4a7c15ul, 1000001 + argc);
  } else {
    memset(grid, 0, N * 8);
    for (long key = 1; key < N / 8; key++) table[key * 0x9e3779b97f4a7c15ul >> 41] = (entry){key, key};
    for (long i = 0; i < 8000000; i++) {
      long key = 1 + ((seed = seed * 6364136223846793005ul + 1) >> 42);
      if (argv[1][0] == 'p') sum += find_slot(table, key);
      else if (argv[1][0] == 'g') sum += get_value(table, key);
      else count_hit(table, key, &sum);
    }
  }
  printf("%ld\n", sum);
}
