/* mpi_straggler WAY SLOW [THREADS]
 *
 * Rank SLOW is late by a tenth of a second in each of five steps, and the others wait for it in the
 * given way. It sleeps, so that the machine's load cannot make another rank the slowest. With
 * THREADS, it keeps that many threads busy instead. Every rank then prints the same sum. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *spin(void *unused)
{
    struct timespec now, end;

    clock_gettime(CLOCK_MONOTONIC, &end);
    do
        clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - end.tv_sec) * 1e9 + (now.tv_nsec - end.tv_nsec) < 1e8);
    return unused;
}

static void be_late(int threads)
{
    pthread_t workers[16];

    for (int i = 0; i < threads; i++)
        pthread_create(&workers[i], NULL, spin, NULL);
    for (int i = 0; i < threads; i++)
        pthread_join(workers[i], NULL);
    if (threads == 0)
        usleep(100000);
}

int main(int argc, char **argv)
{
    const char *way = argv[1];
    int rank, size, level, sum = 0, slow = atoi(argv[2]);

    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int step = 1; step <= 5; step++) {
        int next = (rank + 1) % size, previous = (rank + size - 1) % size, got = 0, done = 0;
        MPI_Request request;

        if (rank == slow)
            be_late(argc > 3 ? atoi(argv[3]) : 0);
        if (strcmp(way, "allreduce") == 0) {
            MPI_Allreduce(&step, &got, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        } else if (strcmp(way, "sendrecv") == 0) {
            MPI_Sendrecv(&step, 1, MPI_INT, next, 7, &got, 1, MPI_INT, previous, 7, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
        } else if (strcmp(way, "test") == 0) {
            MPI_Iallreduce(&step, &got, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD, &request);
            while (!done)
                MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        } else if (strcmp(way, "status") == 0) {
            MPI_Iallreduce(&step, &got, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD, &request);
            while (!done)
                MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        } else if (strcmp(way, "graph") == 0) {
            MPI_Comm ring;

            MPI_Dist_graph_create(MPI_COMM_WORLD, 1, &rank, &(int){1}, &next, &step, MPI_INFO_NULL, 0,
                                  &ring);
            MPI_Comm_free(&ring);
            got = step;
        } else {
            got = step;
        }
        sum += got;
    }
    printf("sum %d\n", sum);
    MPI_Finalize();
    return 0;
}
