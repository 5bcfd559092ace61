/* Prints how each rank's OpenMP threads are placed: "rank 1: 2 threads on 2 CPUs". */
#define _GNU_SOURCE
#include <mpi.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    int rank, provided, threads = 0;
    cpu_set_t used;

    CPU_ZERO(&used);
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp parallel
#pragma omp critical
    {
        threads++;
        CPU_SET(sched_getcpu(), &used);
    }
    printf("rank %d: %d threads on %d CPUs\n", rank, threads, CPU_COUNT(&used));
    MPI_Finalize();
    return 0;
}
