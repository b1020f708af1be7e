/* Each rank computes and then joins a reduction. The rank in argv[1] computes five times as long. */
#include "../hazards/work.h"

#include <mpi.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int is_slow = rank == atoi(argv[1]);
    consume_cpu(is_slow ? 750 : 150);
    /* A rank that waits can yield its core, and then takes no CPU time. This takes some on any machine. */
    static double values[2][1 << 18];
    for (long end = read_thread_milliseconds() + 100; !is_slow && read_thread_milliseconds() < end;)
        for (int round = 0; round < 40; round++)
            MPI_Reduce_local(values[0], values[1], 1 << 18, MPI_DOUBLE, MPI_SUM); /* @local */
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d ranks, sum %d\n", size, sum);
    return MPI_Finalize();
}
