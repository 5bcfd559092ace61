/* soak_rank FOLDER [spawn]: a rank of bin/soak, with MPI if compiled with -DWITH_MPI.
 *
 * It writes its process id to FOLDER/pid.RANK, and prints numbered lines until FOLDER/release
 * exists. FOLDER/exit.RANK or FOLDER/abort.RANK makes it fail with the code in that file.
 * With `spawn`, the job starts two more ranks, which are numbered after its own. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static const char *folder;
static int rank;

static char *own_file(const char *name)
{
    static char path[4096];

    snprintf(path, sizeof path, "%s/%s.%d", folder, name, rank);
    return path;
}

/* An order is used up, so that a restarted job does not meet it again. */
static int order(const char *name)
{
    int code = 0;
    FILE *file = fopen(own_file(name), "r");

    if (file && fscanf(file, "%d", &code) == 1)
        unlink(own_file(name));
    if (file)
        fclose(file);
    return code;
}

#ifdef WITH_MPI
#include <mpi.h>

static MPI_Comm all, relatives;

static void join(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    all = MPI_COMM_WORLD;
    MPI_Comm_get_parent(&relatives);
    int spawned = relatives != MPI_COMM_NULL;
    if (!spawned && argc > 2)
        MPI_Comm_spawn(argv[0], argv + 1, 2, MPI_INFO_NULL, 0, all, &relatives,
                       MPI_ERRCODES_IGNORE);
    if (relatives != MPI_COMM_NULL)
        MPI_Intercomm_merge(relatives, spawned, &all);
    MPI_Comm_rank(all, &rank);
}

/* Sleeps until all have come, since a blocking call would spin through a peer's stall. */
static int agree(int released)
{
    int mine[2] = {released, 1}, sums[2], size, here = 0;
    MPI_Request request;

    MPI_Ibarrier(all, &request);
    while (MPI_Test(&request, &here, MPI_STATUS_IGNORE), !here)
        usleep(2000);
    MPI_Allreduce(mine, sums, 2, MPI_INT, MPI_SUM, all);
    MPI_Comm_size(all, &size);
    if (sums[1] != size)
        MPI_Abort(all, 99);
    int code = order("abort");
    if (code)
        MPI_Abort(MPI_COMM_WORLD, code);
    return sums[0];
}

static void leave(void)
{
    if (relatives != MPI_COMM_NULL) {
        MPI_Comm_free(&all);
        MPI_Comm_disconnect(&relatives);
    }
    MPI_Finalize();
}
#else
static pid_t helper;

/* Each rank starts a daemon, which a failing job must not leave. Odd ranks ignore SIGTERM. */
static void join(int argc, char **argv)
{
    rank = atoi(getenv("PRUN_RANK"));
    if (rank % 2)
        signal(SIGTERM, SIG_IGN);
    if ((helper = fork()) == 0) {
        setsid();
        closefrom(0);
        for (;;)
            pause();
    }
}

static int agree(int released) { return released; }

/* The daemon would outlive a job that succeeds. */
static void leave(void)
{
    if (helper > 0)
        kill(helper, SIGKILL);
}
#endif

int main(int argc, char **argv)
{
    char release[4096];
    int line = 0, code;

    folder = argv[1];
    snprintf(release, sizeof release, "%s/release", folder);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setvbuf(stdout, NULL, _IOLBF, 0);
    join(argc, argv);
    /* Crashes end the rank with their own signal, not through an MPI's handler. */
    signal(SIGSEGV, SIG_DFL);
    agree(0);

    FILE *pid = fopen(own_file("pid"), "w");
    fprintf(pid, "%d\n", getpid());
    fclose(pid);
    do {
        printf("soak %d %d\n", rank, line++);
        if ((code = order("exit")))
            exit(code);
        usleep(50000);
    } while (!agree(access(release, F_OK) == 0));
    leave();
    printf("soak %d %d done\n", rank, line);
    return 0;
}
