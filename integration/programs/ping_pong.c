/* ping_pong untouched|fresh BYTES...: the loop and the timing of `prun-perftest -t tag_lat`, on MPI.
 * Prints each size with the median of 11 batches, in microseconds for half a round trip. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 11, BATCH_US = 8000 };

static int rank, bytes;
static char *outbox, *inbox;

static double batch(int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) {
        if (rank == 1) MPI_Recv(inbox, bytes, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(outbox, bytes, MPI_BYTE, !rank, 1, MPI_COMM_WORLD);
        if (rank == 0) MPI_Recv(inbox, bytes, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    double us = (MPI_Wtime() - start) * 1e6 / calls;
    MPI_Allreduce(MPI_IN_PLACE, &us, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return us;
}

static int calibrate(void) {
    batch(1);
    for (int calls = 1;; calls *= 4) {
        int fitting = BATCH_US / batch(calls);
        if (fitting <= 4 * calls) return fitting > 0 ? fitting : 1;
    }
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 2; i < argc; i++) {
        bytes = atoi(argv[i]);
        char *source = memset(malloc(bytes), 1, bytes);
        inbox = memset(malloc(bytes), 255, bytes);
        outbox = strcmp(argv[1], "fresh") ? source : inbox;
        double times[BATCHES];
        for (int b = 0, calls = calibrate(); b < BATCHES; b++) times[b] = batch(calls);
        qsort(times, BATCHES, sizeof *times, by_value);
        if (rank == 0) printf("%d %f\n", bytes, times[BATCHES / 2] / 2);
        free(source);
        free(inbox);
    }
    MPI_Finalize();
}
