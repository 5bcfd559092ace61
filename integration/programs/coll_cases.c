/* One scenario of the collectives, named by the argument. Each rank prints what it saw. */
#include "coll_test.h"
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

static void report(int status) { printf("%d %s\n", status, status ? prun_last_error() : "ok"); }

/* Prints a digest of sums whose terms differ widely in size, so that any change of order shows. */
static void bits(int calls) {
    uint64_t digest = 0;
    for (size_t count = 3; count < 200000; count *= 37) {
        float *in = malloc(4 * count), *out = malloc(4 * count);
        for (size_t i = 0; i < count; i++) {
            uint64_t dice = mix(mix(rank) + i);
            in[i] = (int32_t)(dice >> 32) / (float)(1u << dice % 23);
        }
        for (int call = 0; call < (count < 1000 ? calls : 1); call++) {
            OK(prun_allreduce(team, in, out, count, PRUN_FLOAT32, PRUN_SUM, NULL));
            for (size_t i = 0; i < count; i++) {
                uint32_t word;
                memcpy(&word, &out[i], 4);
                digest = mix(digest + word);
            }
        }
        free(in), free(out);
    }
    printf("%016llx\n", (unsigned long long)digest);
}

/* Rank 2 stops taking part. The others go on until they fail, and then form a team without it. */
static void lose_a_rank(void) {
    int status = 0, ranks[64], left = 0;
    for (int call = 0; status == 0; call++) {
        if (rank == 2 && call == 10) _exit(0);
        double x = 1;
        status = prun_allreduce(team, PRUN_IN_PLACE, &x, 1, PRUN_FLOAT64, PRUN_SUM, NULL);
    }
    report(status);
    EXPECT(prun_barrier(team, NULL) == status);
    for (int r = 0; r < size; r++)
        if (r != 2) ranks[left++] = r;
    prun_team *rest;
    OK(prun_team_subset(team, ranks, left, &rest));
    int sum = rank;
    OK(prun_allreduce(rest, PRUN_IN_PLACE, &sum, 1, PRUN_INT32, PRUN_SUM, NULL));
    EXPECT(sum == size * (size - 1) / 2 - 2);
    prun_team_free(rest);
}

/* Rank 2 stays outside the library until rank 0 has given up on it. */
static void be_late(void) {
    static int32_t data[1 << 18]; /* Long enough that messages to it are left half sent. */
    sigset_t wake;
    sigemptyset(&wake), sigaddset(&wake, SIGUSR1), sigprocmask(SIG_BLOCK, &wake, NULL);
    int32_t late = getpid(), signal;
    OK(prun_bcast(team, PRUN_IN_PLACE, &late, 1, PRUN_INT32, 2, NULL));
    if (rank == 2) sigwait(&wake, &signal);
    else report(prun_allreduce(team, PRUN_IN_PLACE, data, sizeof data / 4, PRUN_INT32, PRUN_SUM, NULL));
    if (rank == 0) kill(late, SIGUSR1);
}

static void disagree(const char *how) {
    int32_t in[64] = {0}, out[64];
    size_t counts[64], odd = rank == 2;
    for (int r = 0; r < size; r++) counts[r] = 1;
    int status = !strcmp(how, "count") ? prun_allreduce(team, in, out, 4 + odd, PRUN_INT32, PRUN_SUM, NULL)
               : !strcmp(how, "root")  ? prun_bcast(team, in, out, 4, PRUN_INT32, odd, NULL)
               : !strcmp(how, "block") ? prun_gatherv(team, in, 1 + odd, out, counts, NULL, PRUN_INT32, 0, NULL)
               : odd                   ? prun_barrier(team, NULL)
                                       : prun_allreduce(team, in, out, 4, PRUN_INT32, PRUN_MAX, NULL);
    report(status ? status : prun_barrier(team, NULL));
}

static void misuse(void) {
    int32_t data[4] = {0};
    prun_coll_request *request = (void *)data;
    report(prun_barrier(NULL, NULL));
    report(prun_allreduce(team, NULL, data, 1, PRUN_INT32, PRUN_SUM, NULL));
    report(prun_allreduce(team, data, data + 1, 2, PRUN_INT32, PRUN_SUM, NULL));
    report(prun_allreduce(team, data, data + 1, 1, 99, PRUN_SUM, NULL));
    report(prun_allreduce(team, data, data + 1, 1, PRUN_INT32, NULL, NULL));
    report(prun_allreduce(team, data, data + 1, SIZE_MAX, PRUN_INT32, PRUN_SUM, NULL));
    report(prun_bcast(team, PRUN_IN_PLACE, data, 1, PRUN_INT32, -1, &request));
    EXPECT(request == NULL);
    report(prun_barrier(team, NULL));
}

/* The driver is loaded after the first collective, and only rank 0's buffer is on the device. */
static void load_driver_late(const char *path) {
    int64_t host = 1;
    OK(prun_allreduce(team, PRUN_IN_PLACE, &host, 1, PRUN_INT64, PRUN_SUM, NULL));
    void *driver = dlopen(path, RTLD_NOW);
    EXPECT(driver);
    void *(*allocate)(size_t) = dlsym(driver, "mock_allocate");
    int64_t *(*view)(void *) = dlsym(driver, "mock_view");
    void *buffer = rank == 0 && !getenv("MOCK_HOST_ONLY") ? allocate(8) : &host;
    int64_t *seen = buffer == &host ? &host : view(buffer);
    *seen = 10 + rank;
    int status = prun_allreduce(team, PRUN_IN_PLACE, buffer, 1, PRUN_INT64, PRUN_SUM, NULL);
    if (status) report(status);
    else printf("sum %d, asked %s\n", (int)*seen, *(int *)dlsym(driver, "mock_questions") ? "yes" : "no");
}

/* The mean of the largest f16, through a persistent request; rank 0's buffer is on the device. */
static void average_on_device(const char *path) {
    void *driver = dlopen(path, RTLD_NOW);
    EXPECT(driver);
    void *(*allocate)(size_t) = dlsym(driver, "mock_allocate"), *(*view)(void *) = dlsym(driver, "mock_view");
    uint16_t host, *buffer = rank ? &host : allocate(2), *seen = rank ? buffer : view(buffer);
    prun_coll_request *request;
    OK(prun_allreduce(team, PRUN_IN_PLACE, buffer, 1, PRUN_FLOAT16, PRUN_AVERAGE, &request));
    *seen = 0x7bff;
    for (int turn = 0; turn < 2; turn++) OK(prun_coll_post(request)), OK(prun_coll_wait(request));
    printf("mean %x\n", *seen);
    prun_coll_free(request);
}

static int allgather(const void *own, void *all, size_t bytes, void *over) {
    return prun_allgather(over, own, all, bytes, PRUN_UINT8, NULL);
}

/* The first team plays another runtime, over whose allgather a second is made. */
static void bring_an_allgather(void) {
    prun_team *second;
    OK(prun_team_over_allgather(rank, size, allgather, team, &second));
    int32_t sum = rank;
    OK(prun_allreduce(second, PRUN_IN_PLACE, &sum, 1, PRUN_INT32, PRUN_SUM, NULL));
    printf("sum %d of %d\n", sum, prun_team_size(second));
    prun_team_free(second);
}

int main(int argc, char **argv) {
    join();
    EXPECT(argc > 1 && size <= 64);
    if (!strcmp(argv[1], "bits")) bits(argc > 2 ? atoi(argv[2]) : 1);
    if (!strcmp(argv[1], "lose")) lose_a_rank();
    if (!strcmp(argv[1], "late")) be_late();
    if (!strcmp(argv[1], "disagree")) disagree(argv[2]);
    if (!strcmp(argv[1], "over")) bring_an_allgather();
    if (!strcmp(argv[1], "misuse")) misuse();
    if (!strcmp(argv[1], "driver")) load_driver_late(argv[2]);
    if (!strcmp(argv[1], "average")) average_on_device(argv[2]);
    prun_team_free(team);
}
