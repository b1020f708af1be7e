// With -DPLUGIN, a library whose malloc binds to the C library's. Otherwise, the program that loads it.
#include <dlfcn.h>
#include <stdlib.h>
#ifdef PLUGIN
int work(int n) {
  volatile int *values = malloc(n * sizeof(int));
  for (int i = 0; i < n; i++) values[i] = i;
  return values[0];
}
#else
int main(void) {
  void *plugin = dlopen("./plugin.so", RTLD_NOW | RTLD_DEEPBIND);
  return ((int (*)(int))dlsym(plugin, "work"))(1 << 20);
}
#endif
