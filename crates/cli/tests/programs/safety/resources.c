/* Programs that depend on their descriptors, memory, privileges or symbols. Usage: SCENARIO */
#include "../hazards/work.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static void *run_generated_code(void *unused) {
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\xeb\xfe", 2);
    return ((void *(*)(void))code)();
}

static void *spawn_children(void *unused) {
    for (pid_t child;;)
        CHECK(posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ) == 0 && wait_for_child(child) == 0);
}

static void reopen_descriptor(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run_generated_code, NULL) == 0);
    CHECK(pthread_create(&thread, NULL, spawn_children, NULL) == 0);
    for (int round = 0; round < 60000; round++)
        CHECK(close(0) == 0 && open("/dev/null", O_RDONLY) == 0);
}

static long read_status_kilobytes(const char *name) {
    char text[4096] = {0};
    int file = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
    return atol(strstr(text, name) + strlen(name));
}

static void use_address_space(void) {
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){256 << 20, 256 << 20}) == 0);
    consume_cpu(50);
    void *volatile block = malloc(240 << 20);
    CHECK(block != NULL);
    consume_cpu(20);
}

static void lock_memory(void) {
    consume_cpu(30);
    /* Enough for a native run. Root is exempt from the limit. */
    rlim_t limit = 4 << 20;
    if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}) != 0 || (getuid() == 0 && setuid(65534) != 0))
        exit(77);
    if (mlockall(MCL_CURRENT | MCL_FUTURE) != 0)
        exit(77);
    consume_cpu(30);
    CHECK(read_status_kilobytes("VmLck:") > 1 << 10 && read_status_kilobytes("VmRSS:") < 16 << 10);
}

static void run_confined(void) {
    for (int round = 0; round < 20000; round++)
        CHECK(sweep_cells() > 0);
    CHECK(write(1, "done\n", 5) == 5);
    syscall(SYS_exit, 0);
}

static void enter_strict_seccomp(void) {
    consume_cpu(20);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) != 0)
        exit(77);
    run_confined();
}

static void on_alarm(int signal, siginfo_t *info, void *context) {}

static void install_seccomp_filter(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_rt_sigreturn, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    install_handler(SIGALRM, on_alarm, SA_RESTART);
    set_alarm_interval(1000);
    consume_cpu(20);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){6, rules}) != 0)
        exit(77);
    run_confined();
}

static void drop_privileges(void) {
    if (setuid(65534) != 0 || chdir("/") != 0)
        exit(77);
    CHECK(system("echo first") == 0 && pclose(popen("echo second", "w")) == 0);
}

static void look_up_symbols(void) {
    void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
    const char *names[] = {"mmap", "mmap64", "mremap", "munmap", "mprotect", "madvise", "shmdt", "brk", "syscall", "dlclose"};
    for (int index = 0; index < 10; index++)
        CHECK(dlsym(RTLD_DEFAULT, names[index]) == dlsym(libc, names[index]) && dlsym(RTLD_NEXT, names[index]) == dlsym(libc, names[index]));
    CHECK(!dlsym(RTLD_DEFAULT, "cali_begin_region") && !dlsym(RTLD_DEFAULT, "Tau_start"));
}

int main(int argc, char **argv) {
    const char *names[] = {"descriptor", "address_space", "mlockall", "strict", "filter", "setuid", "symbols"};
    void (*scenarios[])(void) = {reopen_descriptor, use_address_space, lock_memory, enter_strict_seccomp, install_seccomp_filter, drop_privileges, look_up_symbols};
    for (int index = 0; index < 7; index++)
        if (!strcmp(argv[1], names[index]))
            return scenarios[index](), 0;
    return 2;
}
