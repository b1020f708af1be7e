#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <stridescope.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REGION(name, ...) stridescope_region_begin(name), (__VA_ARGS__), stridescope_region_end(name)

static volatile long sink;

static void consume_cpu(int milliseconds) {
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do {
        for (int i = 0; i < 20000; i++) sink += i; // @compute
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    } while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < milliseconds * 1000000l);
}

static void touch_pages(int page_count) {
    char *memory = mmap(0, page_count * 4096l, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, page_count * 4096l, MADV_NOHUGEPAGE);
    for (int page = 0; page < page_count; page++) {
        ((volatile char *)memory)[page * 4096l] = 1; // @touch
        for (int i = 0; i < 20000; i++) sink += i;
    }
}

__attribute__((noinline)) static void touch_stack(void) {
    volatile char stack[65536];
    for (int offset = 0; offset < sizeof stack; offset += 1024) stack[offset] = 0;
}

static void *nest_regions(void *scale) {
    touch_stack(), touch_pages(1);
    stridescope_region_begin("outer"); // @outer
    touch_pages(100 * (long)scale);
    for (int call = 0; call < 3; call++) REGION("inner", touch_pages(10 * (long)scale));
    stridescope_region_end("outer");
    return 0;
}

static void nest_recursively(int depth) {
    if (depth) REGION("recursive", touch_pages(10), nest_recursively(depth - 1));
}

static int *indices;
static float *table;

static void gather_table(void) {
    float sum = 0;
    for (int i = 0; i < 1 << 20; i++) sum += table[indices[i]]; // @gather
    sink += sum;
}

static void *run_gather_thread(void *unused) { gather_table(); return 0; }
static void *run_brief_region(void *unused) { REGION("brief", sink++); return 0; }

static void fill_table(void) {
    indices = malloc(4 << 20), table = malloc(32 << 20);
    for (int i = 0; i < 1 << 20; i++) indices[i] = i;
    for (int i = 0; i < 8 << 20; i++) table[i] = i; // @fill
}

static void run_in_thread(void *(*start_routine)(void *), long argument) {
    pthread_t thread;
    pthread_create(&thread, 0, start_routine, (void *)argument);
    pthread_join(thread, 0);
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    REGION("warmup", touch_stack(), touch_pages(1), consume_cpu(1));
    if (!strcmp(mode, "nest")) {
        nest_regions((void *)1);
        run_in_thread(nest_regions, 2);
        stridescope_region_begin("parent");
        if (fork() == 0) nest_regions((void *)3), _exit(0);
        wait(0);
        stridescope_region_end("parent");
        REGION("after", touch_stack(), touch_pages(1), REGION("last", touch_pages(77)));
        nest_recursively(5);
    } else if (!strcmp(mode, "unbalanced")) {
        stridescope_region_end("unmatched");
        REGION("outer", touch_pages(10), stridescope_region_begin("unclosed"), touch_pages(20));
        REGION("later", touch_pages(30));
        for (int call = 0; call < 100000; call++) stridescope_region_begin(call % 2 ? "odd" : "even");
        REGION("last", touch_pages(40));
    } else if (!strcmp(mode, "clocks")) {
        REGION("sleep", usleep(100000), usleep(1000));
        REGION("compute", consume_cpu(100));
    } else if (!strcmp(mode, "crash")) {
        REGION("done", touch_pages(10));
        REGION("fatal", touch_pages(50), consume_cpu(100), raise(SIGKILL));
    } else if (!strcmp(mode, "totals")) {
        int64_t before[4] = {0}, after[4] = {0};
        stridescope_read_counters(before, 4), stridescope_read_counters(before, 4);
        touch_pages(25);
        int event_count = stridescope_read_counters(after, 4);
        for (int event = 0; event < event_count; event++) printf("%s %ld\n", stridescope_counter_name(event), after[event] < 0 ? -1 : after[event] - before[event]);
    } else if (!strcmp(mode, "phases")) {
        REGION("setup", fill_table());
        for (int round = 0; round < atoi(argv[2]); round++) REGION("check", gather_table());
        for (int i = 0; i < 1 << 20; i++) indices[i] = rand() % (8 << 20);
        for (int round = 0; round < atoi(argv[2]); round++) REGION("solve", gather_table(), run_in_thread(run_gather_thread, 0));
    } else if (!strcmp(mode, "many")) {
        for (int call = 0; call < 5000; call++) {
            char name[32];
            sprintf(name, "step %d", call);
            REGION(name, sink++);
            if (call == 0) for (int thread = 0; thread < 1500; thread++) run_in_thread(run_brief_region, 0);
        }
    } else if (!strcmp(mode, "names")) {
        REGION("a \"b\" => c\n", REGION("<d>", touch_pages(5), consume_cpu(30)));
    }
    printf("%d\n", dup(1));
}
