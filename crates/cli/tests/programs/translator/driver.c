/* Calls a generated function repeatedly, and prints a hash of the resulting state.
   Usage: driver ROUNDS [alarms] */
#include "../hazards/work.h"

/* `run_generated_code` loads its registers, flags and vectors from `state`, and stores them there again. */
uint64_t state[512] __attribute__((aligned(64))), arena[1024] __attribute__((aligned(64)));
__thread uint64_t thread_word;
void run_generated_code(void);

static void on_alarm(int signal, siginfo_t *info, void *context) {
    sweep_cells();
}

int main(int argc, char **argv) {
    uint64_t hash = 1;
    for (int i = 0; i < 1024; i++)
        arena[i] = state[i / 2] = hash = (hash ^ hash >> 31) * 6364136223846793005u + 1;
    if (argc > 2) {
        install_handler(SIGALRM, on_alarm, SA_RESTART);
        set_alarm_interval(97);
    }
    for (long round = atol(argv[1]); round > 0; round--) {
        run_generated_code();
        for (int i = 0; i < 17; i++)
            state[i] ^= hash = (hash ^ hash >> 31) * 6364136223846793005u + state[i];
    }
    for (int i = 0; i < 1024; i++)
        hash = (hash ^ hash >> 31) * 6364136223846793005u + arena[i] + state[i / 2];
    printf("%lx %lx\n", hash, thread_word);
}
