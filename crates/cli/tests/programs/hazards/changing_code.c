/* Code that is unloaded and replaced, written at run time, or patched in place. Usage: LIBRARY2 LIBRARY3 */
#include "work.h"
#include <dlfcn.h>

static void call_repeatedly(long milliseconds, long (*function)(void), long expected) {
    for (long end = read_thread_milliseconds() + milliseconds; read_thread_milliseconds() < end;)
        for (int round = 0; round < 300; round++)
            CHECK(sweep_cells() > 0 && function() == expected);
}

/* Writes `mov eax, value; ret`. */
static void write_function(unsigned char *code, int value) {
    code[0] = 0xb8;
    memcpy(code + 1, &value, 4);
    code[5] = 0xc3;
}

static __attribute__((noipa, aligned(16))) long get_patched_value(void) {
    return 1000;
}

int main(int argc, char **argv) {
    for (int round = 0; round < 8; round++) {
        void *library = dlopen(argv[1 + round % 2], RTLD_NOW);
        CHECK(library != NULL);
        call_repeatedly(80, dlsym(library, "sum_plugin_data"), 4096 * (2 + round % 2));
        CHECK(dlclose(library) == 0);
    }
    int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *generated = mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *page = (char *)((uintptr_t)get_patched_value & -4096);
    call_repeatedly(20, get_patched_value, 1000);
    for (int value = 0; value < 4; value++) {
        CHECK(mprotect(page, 4096, protection) == 0);
        write_function((unsigned char *)get_patched_value, value);
        CHECK(mprotect(page, 4096, PROT_READ | PROT_EXEC) == 0);
        call_repeatedly(20, get_patched_value, value);
    }
    for (int value = 0; value < 4; value++) {
        write_function(generated, value);
        call_repeatedly(20, (long (*)(void))generated, value);
    }
}
