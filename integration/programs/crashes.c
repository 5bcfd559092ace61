/* crashes SCENE [RANK]: goes wrong in one way, in every rank or only in that one. With -DWITH_MPI it
 * does so between MPI_Init and MPI_Finalize, while the other ranks wait for it. A comment of the
 * form "at: NAME" marks each line that a backtrace must show. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

static int *volatile nowhere;
static void (*volatile no_function)(void);
static volatile int zero;
static sigjmp_buf way_back;

static void store(void)
{
    *nowhere = 1; /* at: store */
}

static void *in_thread(void *unused)
{
    store(); /* at: thread */
    return unused;
}

static int recurse(int depth)
{
    volatile char frame[100] = {1};
    return depth < 0 ? 0 : recurse(depth + 1) + frame[0]; /* at: recurse */
}

static void fill_array(size_t size)
{
    volatile char array[size];
    array[0] = 1; /* at: array */
    *nowhere = array[0];
}

static void leave(int signal)
{
    _exit(write(1, "handled\n", 8) + signal - SIGSEGV);
}

static void give_up(int signal)
{
    (void)signal;
#ifdef WITH_MPI
    MPI_Abort(MPI_COMM_WORLD, 59);
#endif
    abort();
}

static void pass_on(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
    pause();
}

static void go_back(int signal)
{
    siglongjmp(way_back, signal);
}

/* Faults on purpose and goes on, as a JVM does. */
static void probe(void)
{
    signal(SIGSEGV, go_back);
    for (volatile int turn = 0; turn < 100; turn++)
        if (!sigsetjmp(way_back, 1))
            store();
    signal(SIGSEGV, SIG_DFL);
    puts("recovered");
}

/* Its buffer keeps what earlier calls and signals have left on the stack. */
static void fail_later(int status)
{
    volatile char untouched[32768];
    untouched[0] = 0;
    if (status)
        exit(status);
    assert(untouched[0]); /* at: assert */
}

static void play(const char *scene)
{
    pthread_t thread;
    if (strstr(scene, "leave"))
        signal(SIGSEGV, leave);
    if (strstr(scene, "give-up"))
        signal(SIGSEGV, give_up);
    if (strstr(scene, "pass-on"))
        signal(SIGSEGV, pass_on);
    if (strstr(scene, "probe"))
        probe();

    if (strstr(scene, "store"))
        store(); /* at: play */
    if (strstr(scene, "thread") && !pthread_create(&thread, NULL, in_thread, NULL))
        pthread_join(thread, NULL);
    if (strstr(scene, "recurse"))
        recurse(0);
    if (strstr(scene, "array"))
        fill_array(64 << 20); /* at: fill */
    if (strstr(scene, "jump"))
        no_function(); /* at: jump */
    if (strstr(scene, "divide"))
        zero = 7 / zero;
    if (strstr(scene, "assert"))
        fail_later(0);
    if (strstr(scene, "exit"))
        fail_later(3);
}

int main(int argc, char **argv)
{
#ifdef WITH_MPI
    MPI_Init(&argc, &argv);
#endif
    if (argc < 3 || strcmp(argv[2], getenv("PRUN_RANK")) == 0)
        play(argv[1]); /* at: main */
#ifdef WITH_MPI
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
#endif
    return 0;
}
