/* Programs that remove a resource that the agent depends on. */
#include "work.h"

#include <dlfcn.h>
#include <sched.h>
#include <sys/resource.h>
#include <ucontext.h>

/* Longer than stridescope takes to detect that a process has exited. */
enum { EXIT_DETECTION_MICROSECONDS = 300000 };

static void run_without_memory(void) {
    char text[99];
    puts("start");
    consume_cpu(30);
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){1 << 20, 1 << 20}) == 0);
    /* This runs a lot of code for the first time. */
    for (int i = 0; i < 30000; i++)
        snprintf(text, sizeof text, "%f %g %a", i * 1.5, i * .1, i * 3.);
    puts(text);
}

static void run_in_pid_namespace(void) {
    if (unshare(CLONE_NEWPID) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWPID) != 0)
        exit(77);
    if (fork()) {
        int status;
        CHECK(wait(&status) > 0 && status == 0);
        return;
    }
    /* Searches for a pid that is unused outside the namespace. */
    for (int status = 1; status != 0; CHECK(wait(&status) > 0)) {
        if (fork())
            continue;
        char path[32];
        sprintf(path, "/proc/%d", getpid());
        if (access(path, F_OK) == 0)
            _exit(1);
        usleep(EXIT_DETECTION_MICROSECONDS);
        consume_cpu(100);
        _exit(0);
    }
}

static void *run_after_main_exits(void *main_thread) {
    CHECK(pthread_join((pthread_t)main_thread, NULL) == 0);
    usleep(EXIT_DETECTION_MICROSECONDS);
    CHECK(dlclose(dlopen("libm.so.6", RTLD_NOW)) == 0);
    consume_cpu(100);
    return NULL;
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    printf("%d %d %g\n", signal, info->si_signo, signal / 3.);
}

static void raise_signals(void) {
    for (int i = 0; i < 20; i++)
        raise(SIGUSR1);
    consume_cpu(50);
}

/* As in Go: the handler has SA_ONSTACK with no alternate stack, and the program runs on a stack that it allocated. */
static void run_on_own_stack(void) {
    static char stack[1 << 17];
    static ucontext_t caller, callee;
    install_handler(SIGUSR1, on_signal, SA_ONSTACK);
    getcontext(&callee);
    callee.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    callee.uc_link = &caller;
    makecontext(&callee, raise_signals, 0);
    CHECK(swapcontext(&caller, &callee) == 0);
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (!strcmp(argv[1], "memory"))
        run_without_memory();
    if (!strcmp(argv[1], "namespace"))
        run_in_pid_namespace();
    if (!strcmp(argv[1], "stack"))
        run_on_own_stack();
    if (!strcmp(argv[1], "leader")) {
        CHECK(pthread_create(&thread, NULL, run_after_main_exits, (void *)pthread_self()) == 0);
        pthread_exit(NULL);
    }
}
