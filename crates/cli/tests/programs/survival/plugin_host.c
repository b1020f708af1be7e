/* Runs `update_sink` in each argument that ends in .so, and the other arguments as shell commands. */
#include <dlfcn.h>
#include "../hazards/work.h"

int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        if (strcmp(argv[index] + strlen(argv[index]) - 3, ".so")) {
            CHECK(system(argv[index]) == 0);
            continue;
        }
        void *plugin = dlopen(argv[index], RTLD_NOW);
        CHECK(plugin);
        ((void (*)(void))dlsym(plugin, "update_sink"))();
        dlclose(plugin);
    }
}
