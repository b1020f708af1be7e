/* Code that changes in ways that no interposer sees. Usage: SCENARIO [PLUGIN2 PLUGIN3] */
#include "../hazards/work.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <iconv.h>
#include <setjmp.h>
#include <stdatomic.h>

int get_version(void);
int get_version_slowly(void);
long add_in_loop(long count);
int modify_own_block(int value);
extern char loop_increment[], own_immediate[];
__asm__(".text\n .balign 4096\n get_version: mov $0, %eax\n ret\n"
        "get_version_slowly: mov $0, %eax\n .rept 100\n nop\n .endr\n ret\n"
        "add_in_loop: xor %eax, %eax\n 1: test $1, %dil\n jz 2f\n add $0x7fffffff, %rax\n loop_increment = . - 4\n"
        "2: dec %rdi\n jnz 1b\n ret\n"
        ".balign 4096\n modify_own_block: mov %edi, own_immediate(%rip)\n mov $0, %eax\n own_immediate = . - 4\n ret\n"
        ".balign 4096\n");

static int memory_file;
static atomic_int patched_version, checked_version = -1;
static sigjmp_buf jump_buffer;

static void patch_immediate(void *address, int value) {
    CHECK(pwrite(memory_file, &value, sizeof value, (off_t)address) == sizeof value);
}

static void patch_own_code(void) {
    for (int version = 0; version < 300; version++) {
        patch_immediate((char *)get_version + 1, version);
        patch_immediate((char *)get_version_slowly + 1, version);
        patch_immediate(loop_increment, version);
        for (int round = 0; round < 5000; round++)
            CHECK(get_version() == version && get_version_slowly() == version && add_in_loop(6) == 3 * version);
    }
}

/* It makes no system call between the patch and the call, unless the other thread is not running. */
static void *check_versions(void *unused) {
    for (int version = 0, spin_count = 0; version < 300; spin_count++) {
        version = atomic_load(&patched_version);
        CHECK(get_version() >= version);
        if (spin_count % 64 == 0) {
            __asm__ volatile("xor %%eax, %%eax\n cpuid" ::: "rax", "rbx", "rcx", "rdx");
            CHECK(get_version_slowly() >= version);
        }
        atomic_store(&checked_version, version);
        if (spin_count % 20000 == 0)
            usleep(1);
    }
    return unused;
}

static void patch_from_other_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, check_versions, NULL) == 0);
    for (int version = 1; version <= 300; version++) {
        while (atomic_load(&checked_version) < version - 1)
            usleep(1);
        patch_immediate((char *)get_version + 1, version);
        patch_immediate((char *)get_version_slowly + 1, version);
        atomic_store(&patched_version, version);
    }
    CHECK(pthread_join(thread, NULL) == 0);
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_addr == get_version && info->si_code == SEGV_ACCERR);
    siglongjmp(jump_buffer, 1);
}

static void change_protection(void) {
    install_handler(SIGSEGV, on_fault, 0);
    for (volatile int round = 0; round < 100; round++) {
        for (int call = 0; call < 20000; call++)
            CHECK(get_version() == 0);
        CHECK(mprotect(get_version, 4096, round % 2 ? PROT_READ : PROT_NONE) == 0);
        if (!sigsetjmp(jump_buffer, 1))
            CHECK(get_version() && !"the call did not fault");
        CHECK(mprotect(get_version, 4096, PROT_READ | PROT_EXEC) == 0);
    }
    CHECK(mprotect(modify_own_block, 4096, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    for (int value = 0; value < 20000; value++)
        CHECK(modify_own_block(value) == value);
}

/* glibc loads and unloads its conversion modules by itself. */
static void convert_character_sets(void) {
    static char input[1 << 14], output[1 << 17];
    const char *names[] = {"ISO-8859-1", "ISO-8859-2", "KOI8-R", "CP1251", "ISO-8859-5", "CP437", "ISO-8859-15"};
    unsigned long hash = 0;
    for (size_t index = 0; index < sizeof input; index++)
        input[index] = 0xc0 + index % 32;
    for (int round = 0; round < 700; round++) {
        iconv_t converter = iconv_open("UTF-8", names[round % 7]);
        char *source = input, *destination = output;
        size_t input_bytes = sizeof input, output_bytes = sizeof output;
        CHECK(iconv(converter, &source, &input_bytes, &destination, &output_bytes) == 0 && iconv_close(converter) == 0);
        for (char *byte = output; byte < destination; byte += 61)
            hash = hash * 31 + *byte;
    }
    printf("%lx\n", hash);
}

static char **plugin_paths;
static int use_namespace;

/* As ctypes and RTLD_DEEPBIND libraries do, it takes dlclose from libc itself. */
static void *reload_plugins(void *first_index) {
    int (*close_library)(void *) = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlclose");
    for (long round = (long)first_index; round < 100; round++) {
        const char *path = plugin_paths[round % 2];
        void *library = use_namespace ? dlmopen(LM_ID_NEWLM, path, RTLD_NOW) : dlopen(path, RTLD_NOW);
        CHECK(library != NULL);
        long (*compute_sum)(void) = dlsym(library, "sum_plugin_data");
        for (int call = 0; call < 200; call++)
            CHECK(compute_sum() == 4096 * (2 + round % 2));
        CHECK(close_library(library) == 0);
    }
    return NULL;
}

/* Generated code makes the agent search unsuccessfully for a library just before each real one is loaded. */
static void load_plugins_sequentially(void) {
    void (*generated)(void) = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *(unsigned char *)generated = 0xc3;
    for (char **path = plugin_paths; *path; path++) {
        generated();
        long (*compute_sum)(void) = dlsym(dlopen(*path, RTLD_NOW), "sum_plugin_data");
        /* An exact run goes back to translated code at an allocation. */
        void *volatile block = malloc(1 << 20);
        CHECK(block && compute_sum() > 0);
    }
}

int main(int argc, char **argv) {
    const char *scenario = argv[1];
    memory_file = open("/proc/self/mem", O_RDWR);
    plugin_paths = argv + 2;
    use_namespace = !strcmp(scenario, "namespace");
    if (!strcmp(scenario, "patch"))
        patch_own_code();
    else if (!strcmp(scenario, "thread"))
        patch_from_other_thread();
    else if (!strcmp(scenario, "protection"))
        change_protection();
    else if (!strcmp(scenario, "many"))
        load_plugins_sequentially();
    else if (!strcmp(scenario, "iconv"))
        convert_character_sets();
    else if (!strcmp(scenario, "concurrent")) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, reload_plugins, (void *)1) == 0);
        reload_plugins(NULL);
        CHECK(pthread_join(thread, NULL) == 0);
    } else
        reload_plugins(NULL);
}
