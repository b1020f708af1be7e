// Built with -DLIBRARY it is a library, and with -DDRIVER a program that calls it.
#include <dlfcn.h>
#include <stdio.h>

#ifndef DRIVER
static __thread unsigned histogram[1024];

unsigned fill_histogram(void) {
  unsigned seed = 1, on_stack[1024] = {0};
  for (long n = 0; n < 60000000; n++) {
    seed = seed * 1664525 + 1013904223;
    histogram[seed >> 22]++; // @thread_local
    on_stack[seed >> 22]++; // @stack
  }
  return histogram[seed >> 22] + on_stack[seed >> 22];
}
#endif

#ifndef LIBRARY
__attribute__((weak)) unsigned fill_histogram(void);

int main(int argc, char **argv) {
  unsigned (*fill_function)(void) = argc > 1 ? dlsym(dlopen(argv[1], RTLD_NOW), "fill_histogram") : fill_histogram;
#pragma omp parallel num_threads(2)
  printf("%u\n", fill_function());
}
#endif
