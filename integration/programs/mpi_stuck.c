/* mpi_stuck init|barrier RANK: that rank never comes to MPI_Init, or to a barrier, and the others
 * wait for it there. Each rank prints a line when it is about to wait. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((noinline)) static void wander_off(void)
{
    for (;;)
        pause();
}

static void reach(const char *place, char **argv)
{
    if (strcmp(place, argv[1]) != 0)
        return;
    puts("here");
    fflush(stdout);
    if (strcmp(getenv("PRUN_RANK"), argv[2]) == 0)
        wander_off();
}

int main(int argc, char **argv)
{
    reach("init", argv);
    MPI_Init(&argc, &argv);
    reach("barrier", argv);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
