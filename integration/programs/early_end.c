/* Each rank prints 20 lines, and then one of them ends as argv[1] says: crash, exit or hang. With
 * -DWITH_MPI it is the last rank, once all have printed. Every line must reach a file. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

int main(int argc, char **argv) {
    int rank = 0, size = 1;
#ifdef WITH_MPI
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
#endif
    for (int i = 0; i < 20; i++) printf("step %d of rank %d\n", i, rank);
#ifdef WITH_MPI
    MPI_Barrier(MPI_COMM_WORLD);
#endif
    if (argc == 2 && rank == size - 1) {
        if (!strcmp(argv[1], "crash")) raise(SIGSEGV);
        if (!strcmp(argv[1], "exit")) _exit(3);
    }
    return pause();
}
