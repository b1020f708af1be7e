/* heap_trim MODE: allocates batches of blocks, and never writes to them. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

static char *volatile blocks[100000];

__attribute__((noinline)) static void *xmalloc(size_t bytes) {
  char *block = malloc(bytes); // @wrapper
  if (!block) abort();
  return block;
}

static void run_batches(int batch_count, int block_count, size_t bytes, int uses_wrapper) {
  for (int batch = 0; batch < batch_count; batch++) {
    for (int i = 0; i < block_count && uses_wrapper; i++)
      blocks[i] = xmalloc(bytes); // @wrapped
    for (int i = 0; i < block_count && !uses_wrapper; i++)
      blocks[i] = malloc(bytes); // @direct
    for (int i = 0; i < block_count; i++)
      free(blocks[i]);
  }
}

int main(int argc, char **argv) {
  const char *mode = argv[argc - 1];
  if (!strcmp(mode, "fixed")) mallopt(M_TRIM_THRESHOLD, 4 << 20);
  if (!strcmp(mode, "growth")) run_batches(1, 100000, 8192, 0);
  else if (!strcmp(mode, "wrapper")) run_batches(1500, 100, 32768, 1);
  else run_batches(6000, 24, 65536, 0);
}
