/* mpi_lingering_children COUNT [stay]: spawns COUNT ranks, which run until the file `go` exists.
 * The parent ends at once, unless it is told to stay. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    MPI_Comm others;

    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&others);
    int is_child = others != MPI_COMM_NULL;
    if (!is_child)
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, atoi(argv[1]), MPI_INFO_NULL, 0, MPI_COMM_WORLD,
                       &others, MPI_ERRCODES_IGNORE);
    MPI_Comm_disconnect(&others);
    while (is_child && access("go", F_OK))
        usleep(20000);
    MPI_Finalize();
    puts(is_child ? "child done" : "parent done");
    if (argc > 2)
        pause();
    return 0;
}
