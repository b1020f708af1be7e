/* Prints the number and the value of each signal that it receives, until its input ends. With an argument it can be stopped. */
#include "../hazards/work.h"

static void print_signal(int signal, siginfo_t *info, void *context) {
    char line[32];
    int value = info->si_code == SI_QUEUE ? info->si_value.sival_int : 0;
    CHECK(write(1, line, sprintf(line, "%d %d\n", signal, value)) > 0);
}

int main(int argc, char **argv) {
    struct sigaction action = {.sa_sigaction = print_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigfillset(&action.sa_mask);
    for (int signal = 1; signal <= SIGRTMAX; signal++)
        if (argc == 1 || (signal != SIGTSTP && signal != SIGTTIN && signal != SIGTTOU))
            sigaction(signal, &action, NULL);
    CHECK(write(1, "ready\n", 6) == 6);
    getchar();
}
