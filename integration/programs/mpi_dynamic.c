/* mpi_dynamic SCENE [ARG...]: MPI's dynamic processes and sessions. A wrong answer ends it with 1.
 *
 *   spawn COUNT [KEY=VALUE...]  starts COUNT children, and sums over both jobs
 *   multiple                    starts two programs as one job
 *   nested                      starts a child that starts a grandchild
 *   crash                       starts a child that exits with 7
 *   missing                     tries to start a program that does not exist, and lives on
 *   names                       the two halves of the job meet through a published port
 *   sessions                    a communicator from each process set, without MPI_Init
 *   survive                     the last rank is killed, and the others go on without it
 */
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition)                                                         \
    do {                                                                           \
        if (!(condition)) {                                                        \
            fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition); \
            exit(1);                                                               \
        }                                                                          \
    } while (0)

static int rank, size;
static char *self, host[64];

/* Both sides of an intercommunicator call it. Gives the size of the two together. */
static int meet(MPI_Comm other, int high)
{
    MPI_Comm all;
    int place, total, sum;

    MPI_Intercomm_merge(other, high, &all);
    MPI_Comm_rank(all, &place);
    MPI_Comm_size(all, &total);
    MPI_Allreduce(&place, &sum, 1, MPI_INT, MPI_SUM, all);
    REQUIRE(sum == total * (total - 1) / 2);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&other);
    return total;
}

static int spawn(char *role, int count, char **keys)
{
    char *argv[] = {role, "two words", NULL};
    MPI_Comm children;
    MPI_Info info;

    MPI_Info_create(&info);
    for (; keys && *keys; keys++) {
        char *value = strchr(*keys, '=');
        *value = 0;
        MPI_Info_set(info, *keys, value + 1);
    }
    MPI_Comm_spawn(self, argv, count, info, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
    MPI_Info_free(&info);
    return meet(children, 0);
}

static int multiple(void)
{
    char *commands[] = {self, self}, *first[] = {"first", "two words", NULL},
         *second[] = {"second", "two words", NULL}, **argv[] = {first, second};
    int counts[] = {1, 2}, codes[3] = {-1, -1, -1};
    MPI_Info infos[] = {MPI_INFO_NULL, MPI_INFO_NULL};
    MPI_Comm children;

    MPI_Comm_spawn_multiple(2, commands, argv, counts, infos, 0, MPI_COMM_WORLD, &children, codes);
    REQUIRE(codes[0] == MPI_SUCCESS && codes[2] == MPI_SUCCESS);
    return meet(children, 0);
}

static void child(MPI_Comm parent, char **argv)
{
    char folder[4096];
    int *app, found;

    REQUIRE(argv[1] && argv[2] && !strcmp(argv[2], "two words") && !argv[3]);
    if (!strcmp(argv[1], "doomed"))
        exit(7);
    if (!strcmp(argv[1], "middle"))
        REQUIRE(spawn("leaf", 1, NULL) == size + 1);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &app, &found);
    REQUIRE(found && getcwd(folder, sizeof folder));
    printf("%s %d of %d, app %d, on %s in %s\n", argv[1], rank, size, *app, host, strrchr(folder, '/') + 1);
    meet(parent, 1);
}

static void missing(void)
{
    MPI_Comm children;
    int code = MPI_SUCCESS;

    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int status = MPI_Comm_spawn("./no-such-program", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children, &code);
    REQUIRE(status != MPI_SUCCESS || code != MPI_SUCCESS);
}

static int names(void)
{
    char port[MPI_MAX_PORT_NAME] = "";
    int serves = rank < size / 2, leads = rank == 0 || rank == size / 2;
    MPI_Comm half, other;

    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_split(MPI_COMM_WORLD, serves, rank, &half);
    if (serves && leads) {
        REQUIRE(MPI_Open_port(MPI_INFO_NULL, port) == MPI_SUCCESS);
        REQUIRE(MPI_Publish_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (!serves && leads)
        REQUIRE(MPI_Lookup_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS);
    REQUIRE((serves ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, half, &other) == MPI_SUCCESS);
    int total = meet(other, !serves);
    if (serves && leads) {
        REQUIRE(MPI_Unpublish_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS);
        MPI_Close_port(port);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    REQUIRE(MPI_Lookup_name("ocean", MPI_INFO_NULL, port) != MPI_SUCCESS);
    MPI_Comm_free(&half);
    return total;
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
static int sessions(void)
{
    MPI_Session session;
    int count;

    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Session_get_num_psets(session, MPI_INFO_NULL, &count);
    for (int index = 0; index < count; index++) {
        char name[256];
        int length = sizeof name, sum;
        MPI_Group group;
        MPI_Comm comm;

        MPI_Session_get_nth_pset(session, MPI_INFO_NULL, index, &length, name);
        MPI_Group_from_session_pset(session, name, &group);
        MPI_Group_rank(group, &rank);
        if (rank != MPI_UNDEFINED) {
            MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
            MPI_Comm_size(comm, &size);
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
            REQUIRE(sum == size * (size - 1) / 2);
            if (rank == 0)
                printf("%s has %d\n", name, size);
            MPI_Comm_free(&comm);
        }
        MPI_Group_free(&group);
    }
    return MPI_Session_finalize(&session);
}
#endif

#ifdef MPIX_ERR_PROC_FAILED
static int survive(void)
{
    MPI_Comm rest;
    int class, word;

    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1)
        raise(SIGKILL);
    MPI_Error_class(MPI_Recv(&word, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), &class);
    REQUIRE(class == MPIX_ERR_PROC_FAILED);
    REQUIRE(MPIX_Comm_shrink(MPI_COMM_WORLD, &rest) == MPI_SUCCESS);
    MPI_Comm_size(rest, &word);
    MPI_Comm_free(&rest);
    return word;
}
#endif

int main(int argc, char **argv)
{
    MPI_Comm parent;
    int total = 0;

    REQUIRE(argc > 1);
    self = argv[0];
    gethostname(host, sizeof host - 1);
    setvbuf(stdout, NULL, _IOLBF, 0);
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    if (!strcmp(argv[1], "sessions"))
        return sessions();
#endif
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL)
        child(parent, argv);
    else if (!strcmp(argv[1], "spawn"))
        total = spawn("child", atoi(argv[2]), argv + 3);
    else if (!strcmp(argv[1], "multiple"))
        total = multiple();
    else if (!strcmp(argv[1], "nested"))
        total = spawn("middle", 1, NULL);
    else if (!strcmp(argv[1], "crash"))
        spawn("doomed", 1, NULL);
    else if (!strcmp(argv[1], "missing"))
        missing();
    else if (!strcmp(argv[1], "names"))
        total = names();
#ifdef MPIX_ERR_PROC_FAILED
    else if (!strcmp(argv[1], "survive"))
        total = survive();
#endif
    else
        REQUIRE(!"a known scene");
    if (parent == MPI_COMM_NULL && rank == 0)
        printf("%s: %d in all\n", argv[1], total);
    return MPI_Finalize();
}
