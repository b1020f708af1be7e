/* Writes past the end of a mapping. Usage: [blocked] */
#include "../hazards/work.h"

static __attribute__((noinline)) void fill_bytes(volatile char *bytes) {
    for (long index = 0;; index++) bytes[index] = 1; /* @crash */
}

int main(int argc, char **argv) {
    sigset_t all;
    sigfillset(&all);
    char *bytes = mmap(NULL, 2 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mprotect(bytes + 4096, 4096, PROT_NONE) == 0 && (argc == 1 || sigprocmask(SIG_SETMASK, &all, NULL) == 0));
    /* Under the stress mode, a burst starts after an allocation. */
    void *volatile block = malloc(1 << 20);
    fill_bytes(block ? bytes : NULL);
}
