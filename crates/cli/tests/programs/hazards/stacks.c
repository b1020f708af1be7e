/* Tiny thread stacks and coroutines, and a stack overflow that is caught on an alternate stack. */
#include "work.h"
#include <limits.h>
#include <setjmp.h>
#include <ucontext.h>

enum { FILL_BYTE = 0x5a, COROUTINE_BYTES = 8192 };
static ucontext_t main_context, coroutine_context;
static char coroutine_stack[COROUTINE_BYTES], signal_stack[1 << 16];
static sigjmp_buf jump_buffer;

static void *run_on_tiny_stack(void *unused) {
    consume_cpu(60);
    free(malloc(1 << 20));
    return unused;
}

static void run_coroutine(void) {
    for (;;) {
        consume_cpu(10);
        swapcontext(&coroutine_context, &main_context);
    }
}

static void on_overflow(int signal, siginfo_t *info, void *context) {
    stack_t current_stack;
    CHECK(signal_stack < (char *)&current_stack && (char *)&current_stack < signal_stack + sizeof signal_stack);
    CHECK(sigaltstack(NULL, &current_stack) == 0 && current_stack.ss_sp == signal_stack && current_stack.ss_flags == SS_ONSTACK);
    consume_cpu(30);
    siglongjmp(jump_buffer, 1);
}

static __attribute__((noinline)) long overflow_stack(volatile long *depth) {
    volatile long frame[64] = {*depth + 1};
    return frame[0] < 0 ? 0 : overflow_stack(frame) + frame[1];
}

int main(void) {
    consume_cpu(1);
    pthread_t thread;
    pthread_attr_t attributes;
    CHECK(pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN) == 0);
    CHECK(pthread_create(&thread, &attributes, run_on_tiny_stack, NULL) == 0 && pthread_join(thread, NULL) == 0);

    memset(coroutine_stack, FILL_BYTE, COROUTINE_BYTES);
    getcontext(&coroutine_context);
    coroutine_context.uc_stack = (stack_t){.ss_sp = coroutine_stack, .ss_size = COROUTINE_BYTES};
    makecontext(&coroutine_context, run_coroutine, 0);
    for (int round = 0; round < 8; round++)
        swapcontext(&main_context, &coroutine_context);
    for (int offset = 0; offset < COROUTINE_BYTES - 512; offset++)
        CHECK(coroutine_stack[offset] == FILL_BYTE);

    stack_t old;
    CHECK(sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, &old) == 0);
    CHECK(old.ss_flags == SS_DISABLE);
    install_handler(SIGSEGV, on_overflow, SA_ONSTACK);
    if (!sigsetjmp(jump_buffer, 1))
        overflow_stack(&(long){0});
}
