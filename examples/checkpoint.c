/* A time-stepping loop that can be interrupted and resumed: checkpoint FILE STEPS [CRASH_STEP].
 *
 * It resumes from FILE if that exists. It saves every 100 steps and on SIGUSR1, and on SIGTERM it
 * saves and exits. With CRASH_STEP, the last rank dies at that step of the first run.
 *
 *     mpicc checkpoint.c -o checkpoint
 *     prun -n 2 --max-restarts 1 ./checkpoint run.state 120 110
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { GO_ON, SAVE, SAVE_AND_EXIT };

static volatile sig_atomic_t got_usr1, got_term;

static void on_signal(int number) { *(number == SIGTERM ? &got_term : &got_usr1) = 1; }

static void fail(const char *file) {
    perror(file);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static long load(const char *file) {
    long step = 0;
    FILE *in = fopen(file, "r");
    if (!in) return 0;
    if (fscanf(in, "%ld", &step) != 1) step = 0;
    fclose(in);
    printf("resuming from step %ld\n", step);
    return step;
}

/* The rename replaces the old checkpoint at once, so a crash never leaves half a file. */
static void save(const char *file, long step) {
    char temporary[4096];
    snprintf(temporary, sizeof temporary, "%s.new", file);
    FILE *out = fopen(temporary, "w");
    if (!out || fprintf(out, "%ld\n", step) < 0 || fflush(out) || fsync(fileno(out)) || fclose(out))
        fail(temporary);
    if (rename(temporary, file)) fail(file);
    printf("saved step %ld\n", step);
}

int main(int argc, char **argv) {
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (argc < 3) {
        fprintf(stderr, "usage: checkpoint FILE STEPS [CRASH_STEP]\n");
        return 2;
    }
    const char *restarts = getenv("PRUN_RESTART_COUNT");
    int is_first_run = !restarts || atoi(restarts) == 0;
    long steps = atol(argv[2]), crash_step = argc > 3 && is_first_run ? atol(argv[3]) : -1;

    int rank, size, order = GO_ON;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long step = rank == 0 ? load(argv[1]) : 0;
    MPI_Bcast(&step, 1, MPI_LONG, 0, MPI_COMM_WORLD);

    while (step < steps && order != SAVE_AND_EXIT) {
        usleep(5000); /* This stands for the work of one step. */
        if (++step == crash_step && rank == size - 1) raise(SIGKILL);

        /* A signal reaches the ranks at different moments, so they agree on the step to save. */
        int wish = got_term ? SAVE_AND_EXIT : got_usr1 || step % 100 == 0 ? SAVE : GO_ON;
        MPI_Allreduce(&wish, &order, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (order != GO_ON) {
            got_usr1 = 0;
            if (rank == 0) save(argv[1], step);
        }
    }
    if (rank == 0 && step >= steps) printf("finished step %ld\n", step);
    MPI_Finalize();
    return 0;
}
