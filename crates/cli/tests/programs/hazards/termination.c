/* Computes, then terminates as argv[1] specifies. */
#include "work.h"

static volatile int received;

static void record_signal(int signal, siginfo_t *info, void *context) {
    received = received * 100 + signal;
}

int main(int argc, char **argv) {
    const char *exit_mode = argv[1];
    consume_cpu(80);
    if (!strcmp(exit_mode, "crash"))
        *(volatile int *)8 = 0;
    if (!strcmp(exit_mode, "abort"))
        abort();
    if (!strcmp(exit_mode, "kill"))
        raise(SIGKILL);
    if (!strcmp(exit_mode, "_exit"))
        _exit(3);
    if (!strcmp(exit_mode, "catch"))
        for (int *signal = (int[]){SIGTERM, SIGINT, SIGUSR1, SIGUSR2, 0}; *signal; signal++)
            install_handler(*signal, record_signal, 0);
    printf("ready\n");
    fflush(stdout);
    if (!strcmp(exit_mode, "catch")) {
        while (!received)
            consume_cpu(5);
        /* A duplicate signal would be delivered in this time. */
        consume_cpu(60);
        printf("%d\n", received);
    }
    while (!strcmp(exit_mode, "forever"))
        consume_cpu(100);
    if (!strcmp(exit_mode, "input")) {
        getchar();
        consume_cpu(300);
        CHECK(system("exit 4") == 4 << 8);
        printf("done\n");
    }
}
