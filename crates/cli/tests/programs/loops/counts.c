// Loops with known counts. Each marker is followed by the entries, iterations and flops of its loop.
#include <stdio.h>
#include <stdlib.h>
#define KERNEL __attribute__((noinline))
enum { SIZE = 400 };
struct point { double x, y; };
double left[2][SIZE], right[SIZE][SIZE], product[2][SIZE];
float fixed[1001];
volatile int length = 1003, row_length = 27;

KERNEL void compute_triad(double *a, const double *b, const double *c, long n) {
  for (long i = 0; i < n; i++) // @triad 5 5015 10030
    a[i] = b[i] + 3.0 * c[i];
}

KERNEL void scale_fixed(void) {
  for (int i = 0; i < 1001; i++) // @fixed 5 5005 5005
    fixed[i] *= 1.5f;
}

KERNEL void multiply_sparse(const int *column, const double *value, double *out, int row_count, int width) {
  for (int row = 0; row < row_count; row++) { // @rows 5 185 0
    double total = 0;
    for (int n = row * width; n < (row + 1) * width; n++) // @row 185 4995 9990
      total += value[n] * value[column[n]];
    out[row] = total;
  }
}

KERNEL void multiply_dense(void) {
  for (int i = 0; i < length / 500; i++) // @dense_i 1 2 0
    for (int k = 0; k < SIZE; k++) // @dense_k 2 800 0
      for (int j = 0; j < SIZE; j++) // @dense_j 800 320000 640000
        product[i][j] += left[i][k] * right[k][j];
}

KERNEL void move_points(struct point *restrict points, const struct point *restrict steps, int n) {
  for (int i = 0; i < n; i++) { // @points 5 2505 5010
    points[i].x += steps[i].x;
    points[i].y += steps[i].y;
  }
}

KERNEL double add_square(double total, double value) { return total + value * value; }

KERNEL double sum_squares(const double *a, int n) {
  double total = 0;
  int i = 0;
  while (i < n) // @calls 5 5015 10030
    total = add_square(total, a[i++]);
  return total;
}

KERNEL long count_cases(const int *values, int n) {
  long total = 0;
  for (int i = 0; i < n; i++) { // @cases 5 5015 0
    if (values[i] < 0) abort();
    switch (values[i] % 6) {
      case 0: total += 3; break;
      case 1: total ^= i; break;
      case 2: total *= 5; continue;
      case 3: total -= rand(); break;
      case 4: total >>= 1; break;
      default: total /= 7;
    }
    total &= 0xffffff;
  }
  return total;
}

KERNEL void shift_in_parallel(double *a, const double *b, int n) {
#pragma omp parallel for num_threads(2)
  for (int i = 0; i < n; i++) // @parallel 5 5015 5015
    a[i] = b[i] + 1.5;
#pragma omp parallel for num_threads(2)
  for (int i = 0; i < n / 27; i++) // @parallel_outer 5 185 0
    for (int j = 0; j < n / 37; j++) // @parallel_inner 185 4995 4995
      a[i * 27 + j] = b[j] * 0.5;
}

int main(void) {
  int n = length;
  double *a = calloc(n, 8), *b = calloc(n, 8), *c = calloc(n, 8), total = 0;
  int *column = malloc(4 * n);
  for (int i = 0; i < n; i++) column[i] = i * 7 % n; // @indices 1 1003 0
  for (int step = 0; step < n / 200; step++) { // @steps 1 5 10
    compute_triad(a, b, c, n);
    scale_fixed();
    multiply_sparse(column, b, a, n / 27, row_length);
    move_points((struct point *)a, (struct point *)b, n / 2);
    total += sum_squares(a, n);
    total += count_cases(column, n);
    shift_in_parallel(a, b, n);
  }
  multiply_dense();
  printf("%g\n", total);
}
