// Loops with known footprints. The arguments are a loop's name and a repeat count.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { SIDE = 2048, N = SIDE * SIDE, DEPTH = 128, PLANE = 16384 };
typedef struct { double re, im; } pair;
typedef struct { double x, padding[24]; } record;
typedef struct node { struct node *next; double value[5]; } node;

static unsigned long seed = 1;
static unsigned long draw_random(void) { return (seed = seed * 6364136223846793005ul + 1) >> 33; }

__attribute__((noinline)) static void smooth_column(pair *column) {
  for (int pass = 0; pass < 16; pass++)
    for (int z = 1; z < DEPTH; z++) column[z].re = 0.5 * (column[z].re + column[z - 1].im), column[z].im += 1;
}

__attribute__((noinline)) static double run_loop(const char *name, double *data, node *list) {
  double sum = 0;
  if (!strcmp(name, "sweep"))
    for (long n = 0; n < N; n++) sum += data[n]; // @sweep
  if (!strcmp(name, "prefix"))
    for (long n = 0; n < N / 64; n++) sum += data[n]; // @prefix
  if (!strcmp(name, "columns"))
    for (long column = 0; column < SIDE; column++)
      for (long row = 0; row < SIDE; row++) sum += data[row * SIDE + column]; // @columns
  if (!strcmp(name, "some_columns"))
    for (long column = 0; column < SIDE / 4; column++)
      for (long row = 0; row < SIDE; row++) sum += data[row * SIDE + column]; // @some_columns
  if (!strcmp(name, "field"))
    for (long n = 0; n < N / 25; n++) sum += ((record *)data)[n].x; // @field
  if (!strcmp(name, "face"))
    for (long row = 0; row < SIDE; row++)
      for (long column = 0; column < SIDE / 8; column++) sum += data[row * SIDE + column]; // @face
  if (!strcmp(name, "stencil"))
    for (long n = SIDE; n < N - SIDE; n++) sum += data[n - SIDE] + data[n] + data[n + SIDE]; // @stencil
  if (!strcmp(name, "tiles"))
    for (long tile = 0; tile < N; tile += 512)
      for (int pass = 0; pass < 32; pass++)
        for (long n = tile; n < tile + 512; n++) sum += data[n]; // @tiles
  if (!strcmp(name, "random"))
    for (long n = 0; n < N; n++) sum += data[draw_random() % N]; // @random
  if (!strcmp(name, "sparse"))
    for (long n = 0; n < N; n++) sum += data[draw_random() % (N / 256) * 256]; // @sparse
  if (!strcmp(name, "list"))
    for (node *item = list; item; item = item->next) sum += item->value[0]; // @list
  if (!strcmp(name, "planes"))
    for (long cell = 0; cell < PLANE; cell++) {
      pair column[DEPTH], *volume = (pair *)data;
      for (long z = 0; z < DEPTH; z++) column[z] = volume[z * PLANE + cell]; // @planes
      smooth_column(column);
      for (long z = 0; z < DEPTH; z++) volume[z * PLANE + cell] = column[z]; // @plane_stores
    }
  if (!strcmp(name, "moving"))
    for (int step = 0; step < 16; step++) {
      double *block = calloc(N / 256, 8); // @block
      for (int pass = 0; pass < 64; pass++)
        for (long n = 0; n < N / 256; n++) sum += block[n]; // @moving
      free(block);
      // This takes the start of the freed block, so the next one has another address.
      *(volatile char *)malloc(N / 64) = 0;
    }
  return sum;
}

int main(int argc, char **argv) {
  double *data = malloc(N * 8), sum = 0;
  node *list = NULL;
  for (long n = 0; n < N; n++) data[n] = n & 7;
  for (long n = 0; n < N / 16 && !strcmp(argv[1], "list"); n++) {
    node *item = calloc(1, sizeof *item);
    item->next = list, list = item;
  }
  for (int round = atoi(argv[2]); round > 0; round--) sum += run_loop(argv[1], data, list), data[round] += 1;
  printf("%g\n", sum);
}
