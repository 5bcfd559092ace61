/* Makes its MPI set up shared memory, prints its process id and waits to be ended. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { COUNT = 1 << 16 };

int main(int argc, char **argv)
{
    static int numbers[COUNT];
    void *base;
    MPI_Comm node;
    MPI_Win window;

    MPI_Init(&argc, &argv);
    MPI_Allreduce(MPI_IN_PLACE, numbers, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Win_allocate_shared(4096, 1, MPI_INFO_NULL, node, &base, &window);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("%d\n", (int)getpid());
    fflush(stdout);
    for (;;)
        pause();
}
