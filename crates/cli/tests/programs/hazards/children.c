/* Starts a child with each process creation function. Each of the 8 processes computes, and must be tracked. */
#include "work.h"
#include <dirent.h>
#include <spawn.h>

static void print_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(directory));)
        printf("%s ", entry->d_name);
    closedir(directory);
    fflush(stdout);
}

static void *allocate_repeatedly(void *unused) {
    for (;;)
        free(malloc(1 << 20));
}

int main(int argc, char **argv) {
    print_descriptors();
    consume_cpu(40);
    if (argc > 1)
        return 7;
    char *child_arguments[] = {argv[0], "child", NULL}, *no_environment[] = {NULL};
    /* A fork must not inherit a lock that this thread holds. */
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, allocate_repeatedly, NULL) == 0);
    pid_t child;
    for (int method = 0; method < 6; method++) {
        if (method == 0 && (child = fork()) == 0) {
            closefrom(0);
            consume_cpu(40);
            _exit(7);
        }
        if (method == 1 && (child = fork()) == 0) {
            closefrom(3);
            execve(argv[0], child_arguments, no_environment);
        }
        if (method == 2 && (child = vfork()) == 0)
            execv(argv[0], child_arguments);
        if (method == 3)
            CHECK(posix_spawn(&child, argv[0], NULL, NULL, child_arguments, no_environment) == 0);
        if (method == 4 && (child = fork()) == 0)
            execle(argv[0], argv[0], "child", NULL, no_environment);
        if (method == 5 && (child = fork()) == 0)
            execlp("env", "env", "-i", argv[0], "child", NULL);
        CHECK(wait_for_child(child) == 7 << 8);
    }
    setenv("SELF", argv[0], 1);
    CHECK(system("\"$SELF\" child; exit $?") == 7 << 8);
    for (int round = 0; round < 50; round++) {
        if ((child = fork()) == 0)
            _exit(malloc(1 << 20) == NULL);
        CHECK(wait_for_child(child) == 0);
    }
}
