// Data of every storage class. "expect VARIABLE | TYPE | FIELD" gives the names of what its line accesses.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define NOINLINE __attribute__((noinline))
#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")
enum { N = 600 };

typedef struct { double x, y, z; } Vector;
struct particle { Vector position; float mass; int id; };
struct grid { int n; double *density; float *flux; };
struct node { struct node *next; long key; };

struct particle table[N];
static double *weights;
_Thread_local long counts[N];

static void *check_block(void *block) {
  if (!block) abort();
  return block;
}
static void *get_aligned(size_t bytes) {
  void *block;
  if (posix_memalign(&block, 4096, bytes)) abort();
  return block;
}
NOINLINE void *get_elements(size_t count, size_t size) { return get_aligned(count * size); }
NOINLINE double *make_zeros(size_t count) {
  double *zeros = check_block(malloc(count * sizeof *zeros));
  memset(zeros, 0, count * sizeof *zeros);
  return zeros;
}
NOINLINE void *get_with_header(size_t bytes) {
  size_t *header = calloc(1, bytes + 16);
  header[0] = bytes;
  return header + 2;
}
NOINLINE int make_ints(int count, int **result) {
  *result = calloc(count, sizeof(int));
  return !*result;
}
NOINLINE void init_grid(struct grid *g, int n) {
  g->n = n;
  g->density = make_zeros(n);
  g->flux = calloc(n, sizeof(float));
}
NOINLINE struct grid *create_grid(int n) {
  struct grid *created = malloc(sizeof *created);
  init_grid(created, n);
  return created;
}
NOINLINE void fill_buffer(short *values, int n) {
  for (int i = 0; i < n; i++) values[i] = i; // expect buffer | short int |
}
NOINLINE long use_own_frame(int n) {
  long tile[N], total = 0;
  for (int i = 0; i < n; i++) tile[i] = i * i; // expect tile | long int |
  KEEP(tile);
  return total + tile[n / 2];
}

NOINLINE void fill_scratch(float *values, int n) {
  for (int i = 0; i < n; i++) values[i] = i; // expect scratch | float |
}
// The agent emits only a few of these small blocks.
NOINLINE void use_temporaries(int n) {
  float *scratch = malloc(n * sizeof(float));
  int *order = malloc(n * sizeof(int));
  fill_scratch(scratch, n);
  for (int i = 0; i < n; i++) order[i] = i; // expect order | int |
  KEEP(scratch);
  KEEP(order);
  free(scratch), free(order);
}
NOINLINE void fill_untyped(void *memory, int n) {
  struct particle *items = memory;
  for (int i = 0; i < n; i++) items[i].id = i; // expect untyped | particle | id
}

int main(int argc, char **argv) {
  int n = N + 1 - argc;
  double *input = get_elements(n, 8);
  double *output = get_elements(n, 8);
  float *left = calloc(n, 4), *right = calloc(n, 4);
  struct particle *particles = get_with_header(n * sizeof *particles);
  double (*matrix)[8] = malloc(n * sizeof *matrix);
  int *indices;
  if (make_ints(n, &indices)) return 1;
  struct grid fine;
  init_grid(&fine, n);
  struct grid *coarse = create_grid(n);
  weights = make_zeros(n);
  double **rows = malloc(n * sizeof *rows);
  for (int i = 0; i < 4 * argc; i++) rows[i] = make_zeros(n);
  short buffer[N];
  struct node *head = NULL;
  for (int i = 0; i < 100; i++) {
    struct node *added = malloc(sizeof *added);
    *added = (struct node){head, i};
    head = added;
  }
  KEEP(&fine);
  for (int i = 0; i < n; i++) input[i] = i; // expect input | double |
  for (int i = 0; i < n; i++) output[i] = i; // expect output | double |
  for (int i = 0; i < n; i++) left[i] = i; // expect left | float |
  for (int i = 0; i < n; i++) right[i] = i; // expect right | float |
  for (int i = 0; i < n; i++) particles[i].position.y = i; // expect particles | particle | position.y
  for (int i = 0; i < n; i++) matrix[i][3] = i; // expect matrix | double |
  for (int i = 0; i < n; i++) indices[i] = i; // expect indices | int |
  for (int i = 0; i < n; i++) fine.density[i] = i; // expect fine.density | double |
  for (int i = 0; i < n; i++) fine.flux[i] = i; // expect fine.flux | float |
  for (int i = 0; i < n; i++) coarse->density[i] = i; // expect coarse->density | double |
  for (int i = 0; i < n; i++) weights[i] = i; // expect weights | double |
  for (int i = 0; i < n; i++) rows[2][i] = i; // expect rows[] | double |
  for (int i = 0; i < n; i++) table[i].mass = i; // expect table | particle | mass
  for (int i = 0; i < n; i++) counts[i] = i; // expect counts | long int |
  KEEP(head);
  for (struct node *p = head; p; p = p->next)
    p->key *= 3; // expect added | node | key
  fill_buffer(buffer, n);
  for (int i = 0; i < 2000; i++) use_temporaries(n / 20);
  void *untyped = calloc(n, sizeof(struct particle));
  fill_untyped(untyped, n);
  KEEP(untyped);
  void *all[] = {input, output, left, right, particles, matrix, indices, coarse, weights, rows, table, counts, buffer};
  KEEP(all);
  printf("%ld\n", use_own_frame(n));
}
