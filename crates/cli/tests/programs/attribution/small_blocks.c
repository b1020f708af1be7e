// Loops over heap blocks that are too many to be tracked one by one.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { CELLS = 400000, ROWS = 200 };
static double *position[CELLS], *velocity[CELLS], *mixed_blocks[CELLS];

int main(int argc, char **argv) {
  double sum = 0;
  for (int i = 0; i < CELLS; i++) {
    position[i] = calloc(12, sizeof(double)); // @position
    velocity[i] = calloc(3, sizeof(double)); // @velocity
    mixed_blocks[i] = rand() % 2 ? position[i] : velocity[i];
  }
  for (int round = 0; round < 30; round++) {
    for (long i = 0; i < CELLS; i++)
      sum += velocity[i * 7919 % CELLS][0]; // @interleaved
    for (long i = 0; i < CELLS; i++)
      sum += mixed_blocks[i * 7919 % CELLS][0]; // @mixed
  }
  // The rows reuse the addresses of freed blocks.
  for (int i = 0; i < CELLS; i++) free(position[i]), free(velocity[i]);
  for (int i = 0; i < ROWS; i++) mixed_blocks[i] = calloc(230, sizeof(double)); // @rows
  for (int step = 0; step < 1000000; step++)
    for (int i = 0; i < ROWS; i++) {
      double *row = mixed_blocks[i];
      sum += row[step % 230]; // @reused
    }
  printf("%g\n", sum);
}
