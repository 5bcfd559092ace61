/* Times collectives on float32, in one loop for an MPI and, with -DPRUN, for libprun_comm:
 *
 *     coll_loop MILLISECONDS COLLECTIVE:BYTES...
 *
 * prints "COLLECTIVE:BYTES MICROSECONDS" for each: the median of five batches that share the time
 * (three if one call outlasts them), each as slow as its slowest rank.
 *
 * BYTES is the vector, or one rank's block. The buffers come from malloc, a broadcast's root goes
 * round the ranks, and the last result is checked. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BARRIER, BCAST, ALLREDUCE, ALLGATHER, ALLTOALL, REDUCE_SCATTER, KINDS, BATCHES = 5 };
static const char *const names[] = {"barrier", "bcast", "allreduce", "allgather", "alltoall", "reduce_scatter"};
static int rank, size;

#ifdef PRUN
#include <prun/coll.h>
static prun_team *team;
static int begin(void) { return prun_team_world(&team) || (rank = prun_team_rank(team), size = prun_team_size(team), 0); }
static void end(void) { prun_team_free(team); }
static int slowest(double *t) { return prun_allreduce(team, PRUN_IN_PLACE, t, 1, PRUN_FLOAT64, PRUN_MAX, NULL); }
static inline int call(int kind, float *in, float *out, int n, int root) {
    switch (kind) {
    case BARRIER: return prun_barrier(team, NULL);
    case BCAST: return prun_bcast(team, PRUN_IN_PLACE, out, n, PRUN_FLOAT32, root, NULL);
    case ALLREDUCE: return prun_allreduce(team, in, out, n, PRUN_FLOAT32, PRUN_SUM, NULL);
    case ALLGATHER: return prun_allgather(team, in, out, n, PRUN_FLOAT32, NULL);
    case ALLTOALL: return prun_alltoall(team, in, out, n, PRUN_FLOAT32, NULL);
    default: return prun_reduce_scatter(team, in, out, n, PRUN_FLOAT32, PRUN_SUM, NULL);
    }
}
#else
#include <mpi.h>
#define WORLD MPI_COMM_WORLD
static int begin(void) { return MPI_Init(NULL, NULL) || MPI_Comm_rank(WORLD, &rank) || MPI_Comm_size(WORLD, &size); }
static void end(void) { MPI_Finalize(); }
static int slowest(double *t) { return MPI_Allreduce(MPI_IN_PLACE, t, 1, MPI_DOUBLE, MPI_MAX, WORLD); }
static inline int call(int kind, float *in, float *out, int n, int root) {
    switch (kind) {
    case BARRIER: return MPI_Barrier(WORLD);
    case BCAST: return MPI_Bcast(out, n, MPI_FLOAT, root, WORLD);
    case ALLREDUCE: return MPI_Allreduce(in, out, n, MPI_FLOAT, MPI_SUM, WORLD);
    case ALLGATHER: return MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, WORLD);
    case ALLTOALL: return MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, WORLD);
    default: return MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, WORLD);
    }
}
#endif

static void require(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "coll_loop, rank %d: %s\n", rank, what);
    exit(1);
}

/* Eighths, whose sums are exact in any order. */
static float value(int from, size_t i) { return ((int)((unsigned)(i + from * 7919) * 0x9e3779b1u >> 22) - 512) / 8.0f; }

static float expected(int kind, size_t n, size_t i) {
    if (kind == BCAST) return value(0, i);
    if (kind == ALLGATHER || kind == ALLTOALL) return value(i / n, i % n + (kind == ALLTOALL) * rank * n);
    float sum = 0;
    for (int from = 0; from < size; from++) sum += value(from, i + (kind == REDUCE_SCATTER) * rank * n);
    return sum;
}

static double batch(int kind, float *in, float *out, int n, long calls) {
    struct timespec start, stop;
    static int root;
    int failed = call(BARRIER, NULL, NULL, 0, 0);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < calls; i++) {
        failed |= call(kind, in, out, n, root);
        root = root + 1 < size ? root + 1 : 0;
    }
    /* Without this, ranks that share a core could each look quick by starting late. */
    failed |= call(BARRIER, NULL, NULL, 0, 0);
    clock_gettime(CLOCK_MONOTONIC, &stop);
    double each = ((stop.tv_sec - start.tv_sec) * 1e6 + (stop.tv_nsec - start.tv_nsec) / 1e3) / calls;
    require(!failed && !slowest(&each), "a call failed");
    return each;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double measure(int kind, size_t n, double microseconds) {
    size_t inputs = kind == ALLTOALL || kind == REDUCE_SCATTER ? n * size : n;
    size_t outputs = kind == ALLTOALL || kind == ALLGATHER ? n * size : n;
    float *in = malloc(4 * inputs + 4), *out = malloc(4 * outputs + 4);
    require(in && out, "no memory");
    for (size_t i = 0; i < inputs; i++) in[i] = value(rank, i);
    for (size_t i = 0; i < outputs; i++) out[i] = value(rank, i);
    require(!call(kind, in, out, n, 0), "a call failed");

    /* The batches that find the number of calls also warm up. */
    double share = microseconds / BATCHES, times[BATCHES], each;
    for (long calls = 1; calls * (each = batch(kind, in, out, n, calls)) < share;) calls *= 2;
    int batches = each > 2 * share ? 3 : BATCHES;
    for (int b = 0; b < batches; b++) times[b] = batch(kind, in, out, n, share / each + 1);

    for (size_t i = 0; i < outputs; i += 1 + i % 61) require(out[i] == expected(kind, n, i), "a wrong result");
    free(in), free(out);
    qsort(times, batches, sizeof *times, ascending);
    return times[batches / 2];
}

int main(int argc, char **argv) {
    require(argc > 2 && !begin(), "cannot start");
    for (int a = 2; a < argc; a++) {
        char name[32];
        size_t bytes;
        int kind = 0;
        require(sscanf(argv[a], "%31[^:]:%zu", name, &bytes) == 2, "a case is COLLECTIVE:BYTES");
        while (kind < KINDS && strcmp(name, names[kind])) kind++;
        require(kind < KINDS, "no such collective");
        double each = measure(kind, bytes / 4, atof(argv[1]) * 1000);
        if (rank == 0) printf("%s %.4f\n", argv[a], each);
    }
    end();
}
