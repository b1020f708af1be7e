/* Preloaded, it makes fdatasync hang until the program has finished. As a program, it finishes only after such a call. */
#include "../hazards/work.h"

int fdatasync(int descriptor) {
    fclose(fopen("hung", "w"));
    while (access("finished", F_OK))
        usleep(1000);
    return 0;
}

int main(void) {
    long sweep_count = 0;
    for (; access("hung", F_OK); sweep_count++)
        sweep_cells();
    /* Many times the capacity of a ring. */
    for (int round = 0; round < 2000; round++, sweep_count++)
        sweep_cells();
    printf("%ld\n", sweep_count * CELLS);
    fclose(fopen("finished", "w"));
}
