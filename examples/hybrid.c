/* Prints the CPU that each OpenMP thread of each rank runs on.
 *
 *     mpicc -fopenmp hybrid.c -o hybrid
 *     prun -n 2 -x OMP_PLACES=cores -x OMP_PROC_BIND=close ./hybrid
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, provided;

    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp parallel
    printf("rank %d, thread %d of %d, on CPU %d\n", rank, omp_get_thread_num(), omp_get_num_threads(),
           sched_getcpu());
    MPI_Finalize();
    return 0;
}
