/* Two threads on one processor increment a per-CPU counter in a restartable sequence, as tcmalloc does. */
#include "../hazards/work.h"
#if __has_include(<sys/rseq.h>)
#include <sched.h>
#include <sys/rseq.h>

static long counter;
static volatile int is_done;

static void increment_counter(void) {
    struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
retry:
    __asm__ goto(".pushsection __rseq_cs, \"aw\"\n .balign 32\n 3: .long 0, 0\n .quad 1f, 2f - 1f, 4f\n .popsection\n"
                 "leaq 3b(%%rip), %%rax\n movq %%rax, %[descriptor]\n"
                 "1: movq %[counter], %%rax\n .rept 40\n imul $1, %%rax\n .endr\n addq $1, %%rax\n movq %%rax, %[counter]\n 2:\n"
                 ".pushsection __rseq_failure, \"ax\"\n .long 0x53053053\n 4: jmp %l[retry]\n .popsection\n"
                 :
                 : [descriptor] "m"(area->rseq_cs), [counter] "m"(counter)
                 : "rax", "memory", "cc"
                 : retry);
}

static void *increment_periodically(void *count) {
    for (; !is_done; ++*(long *)count) {
        usleep(50);
        increment_counter();
    }
    return NULL;
}

int main(void) {
    if (__rseq_size == 0)
        return 77;
    cpu_set_t processors = {0};
    CPU_SET(sched_getcpu(), &processors);
    CHECK(sched_setaffinity(0, sizeof processors, &processors) == 0);
    pthread_t thread;
    long other_count = 0, own_count = 0;
    CHECK(pthread_create(&thread, NULL, increment_periodically, &other_count) == 0);
    for (; own_count < 5000000; own_count++)
        increment_counter();
    is_done = 1;
    CHECK(pthread_join(thread, NULL) == 0);
    printf("%ld updates lost\n", own_count + other_count - counter);
}
#else
int main(void) { return 77; }
#endif
