// driver KERNEL ROUNDS THREADS [print|crash|fork]
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

extern "C" {
int get_width();
void run_branch(float *, int, int), run_rare_branch(float *, int), run_uneven_loop(float *, int);
void run_loop_tail(float *, int), run_low_lanes(float *, int);
void run_coherent_branch(float *, int), look_up_values(float *, float *, int *, int);
__attribute__((weak)) void other_run_branch(float *, int, int);
}
void ISPCPrintInstrument();

const int N = 1024, TABLE_SIZE = 1 << 24;

static void run_kernel(std::string kernel, int rounds) {
    std::vector<float> a(kernel == "lookup" ? TABLE_SIZE / 16 : N, 1), table(kernel == "lookup" ? TABLE_SIZE : 0);
    std::vector<int> indices(a.size());
    for (int &index : indices) index = rand() % TABLE_SIZE;
    for (int round = 0; round < rounds; round++) {
        if (kernel == "branch" || kernel == "all") run_branch(a.data(), N, 4);
        if (kernel == "coherent") run_branch(a.data(), N, 1), run_coherent_branch(a.data(), N);
        if (kernel == "rare" || kernel == "all") run_rare_branch(a.data(), N);
        if (kernel == "uneven" || kernel == "all") run_uneven_loop(a.data(), N);
        if (kernel == "tail" || kernel == "all") run_loop_tail(a.data(), N);
        if (kernel == "all") run_low_lanes(a.data(), 4);
        if (kernel == "lookup") look_up_values(a.data(), table.data(), indices.data(), a.size());
        if (other_run_branch) other_run_branch(a.data(), N, 4);
    }
}

int main(int argc, char **argv) {
    std::string exit_mode = argc > 4 ? argv[4] : "";
    std::vector<std::thread> threads;
    for (int thread = 1; thread < atoi(argv[3]); thread++) threads.emplace_back(run_kernel, argv[1], atoi(argv[2]));
    run_kernel(argv[1], atoi(argv[2]));
    for (auto &thread : threads) thread.join();
    if (exit_mode == "crash") raise(SIGKILL);
    if (exit_mode == "fork" && fork() == 0) run_kernel(argv[1], atoi(argv[2]));
    wait(nullptr);
    printf("width %d\n", get_width());
    if (exit_mode != "") ISPCPrintInstrument();
    puts("done");
}
