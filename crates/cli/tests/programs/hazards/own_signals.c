/* The program owns every signal: it handles them all, profiles itself, and blocks all in a worker. */
#include "work.h"

static volatile int delivery_counts[65];

static void count_signal(int signal, siginfo_t *info, void *context) {
    delivery_counts[signal]++;
}

static void *run_worker(void *unused) {
    sigset_t all, pending = {0};
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    consume_cpu(100);
    /* A SIGPROF may be pending for the main thread. */
    CHECK(sigpending(&pending) == 0 && sigdelset(&pending, SIGPROF) == 0 && sigisemptyset(&pending));
    return unused;
}

int main(void) {
    for (int signal = 1; signal <= SIGRTMAX; signal++) {
        struct sigaction old, new = {.sa_sigaction = count_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
        sigaddset(&new.sa_mask, SIGUSR2);
        if (sigaction(signal, &new, &old) != 0)
            continue;
        printf("%d: %p %x, ", signal, old.sa_handler, old.sa_flags);
        CHECK(sigaction(signal, NULL, &old) == 0 && old.sa_sigaction == count_signal);
        printf("%x %d %d\n", old.sa_flags, sigismember(&old.sa_mask, SIGUSR2), sigismember(&old.sa_mask, SIGUSR1));
    }
    CHECK(setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL) == 0);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run_worker, NULL) == 0);
    consume_cpu(100);
    CHECK(pthread_join(thread, NULL) == 0);
    /* glibc signals every thread to change the user. */
    CHECK(setuid(getuid()) == 0);
    raise(SIGRTMIN);
    __asm__ volatile("int3");
    for (int signal = 1; signal <= 64; signal++)
        CHECK(signal == SIGPROF ? delivery_counts[signal] > 5 : delivery_counts[signal] == (signal == SIGRTMIN || signal == SIGTRAP));

    install_handler(SIGUSR1, count_signal, SA_RESETHAND);
    raise(SIGUSR1);
    CHECK(delivery_counts[SIGUSR1] == 1 && signal(SIGUSR1, SIG_IGN) == SIG_DFL);

    install_handler(SIGALRM, count_signal, 0);
    set_alarm_interval(5000);
    int pipe_descriptors[2];
    char byte;
    CHECK(pipe(pipe_descriptors) == 0 && read(pipe_descriptors[0], &byte, 1) == -1 && errno == EINTR);
}
