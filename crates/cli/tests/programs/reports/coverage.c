/* coverage MODE MILLISECONDS: runs the loop of MODE for MILLISECONDS of CPU time. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

static volatile long cells[4096];

int main(int argc, char **argv) {
  /* mov ecx, 1 << 20; dec ecx; jnz back; ret */
  static const unsigned char loop[] = {0xb9, 0, 0, 0x10, 0, 0xff, 0xc9, 0x75, 0xfc, 0xc3};
  void *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(code, loop, sizeof loop);
  const char *mode = argv[1];
  clock_t end = clock() + atol(argv[2]) * (CLOCKS_PER_SEC / 1000);
  unsigned long state = argc;
  while (clock() < end) {
    if (!strcmp(mode, "generated"))
      ((void (*)(void))code)();
    else if (!strcmp(mode, "registers"))
      for (long i = 0; i < 1 << 22; i++) state ^= state << 13, state ^= state >> 7;
    else
      for (long i = 0; i < 1 << 19; i++) cells[i % 4096] += i;
  }
  if (!strcmp(mode, "crash")) abort();
  return state == 0;
}
