// Sums the columns of a matrix pairwise, in blocks that have a prologue and a remainder. Build it without -g.
#include <stdio.h>
#include <stdlib.h>

__attribute__((noipa)) static double sum_pairwise(const double *data, long count, long stride) {
  if (count > 128) {
    long half = count / 2 - count / 2 % 8;
    return sum_pairwise(data, half, stride) + sum_pairwise(data + half * stride, count - half, stride);
  }
  double sums[8], total = 0;
  long index;
#pragma GCC unroll 8
  for (int lane = 0; lane < 8; lane++) sums[lane] = data[lane * stride];
  for (index = 8; index < count - count % 8; index += 8)
#pragma GCC unroll 8
    for (int lane = 0; lane < 8; lane++) sums[lane] += data[(index + lane) * stride];
  for (; index < count; index++) total += data[index * stride];
  for (int lane = 0; lane < 8; lane++) total += sums[lane];
  return total;
}

int main(int argc, char **argv) {
  long rows = atol(argv[1]), columns = 12000000 / rows;
  double *matrix = malloc(8 * rows * columns), total = 0;
  for (long n = 0; n < rows * columns; n++) matrix[n] = 1;
  for (int round = 0; round < 8; round++)
    for (long column = 0; column < columns; column++) total += sum_pairwise(matrix + column, rows, columns);
  printf("%g\n", total);
}
