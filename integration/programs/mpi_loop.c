/* Times an MPI's collectives on float32:
 *
 *     mpi_loop usual|paired|alternating MILLISECONDS COLLECTIVE:BYTES...
 *
 * prints "COLLECTIVE:BYTES MICROSECONDS" for each: the median of batches that share the time, each as
 * slow as its slowest rank. `paired` alternates them with batches that go straight to the MPI, past
 * anything preloaded, and adds their median and the median ratio of neighbours. `alternating` is
 * `paired` with calls that use two communicators in turn.
 *
 * COLLECTIVE may name a form with a request, such as `ibcast` or `bcast_init`; each call is then waited for
 * at once. BYTES is the vector, or one rank's block. A root goes round the ranks. */
#include "mpi_host.h"
#include <strings.h>

enum { BATCHES = 15, MOST_RANKS = 4096 };
static struct api apis[2];
static MPI_Comm comms[2];
static int size, form;

/* For a form with a request: its function, and those that start and complete it, both ways. */
static struct {
    int (*make)();
    __typeof__(MPI_Start) *start;
    __typeof__(MPI_Wait) *wait;
    /* A persistent call for each of the first two roots. */
    MPI_Request requests[2];
} requesters[2];

static void prepare(struct call c, int ways) {
    char name[48];
    snprintf(name, sizeof name, "PMPI_%s", form_name(c.kind, form));
    for (int way = 0; way < ways; way++) {
        requesters[way].make = way ? host_function(name) : usual_function(c.kind, form, "");
        requesters[way].start = way ? host_function("PMPI_Start") : MPI_Start;
        requesters[way].wait = way ? host_function("PMPI_Wait") : MPI_Wait;
        for (int i = 0; form == PERSISTENT && i < 2; i++)
            c.root = i % size, make_request(requesters[way].make, form, &c, requesters[way].requests + i);
    }
}

static void make_and_wait(int way, const struct call *c) {
    MPI_Request *request = requesters[way].requests + c->root % 2;
    if (form == PERSISTENT) requesters[way].start(request);
    else make_request(requesters[way].make, form, c, request);
    requesters[way].wait(request, MPI_STATUS_IGNORE);
}

static double batch(const struct api *api, struct call *c, long calls) {
    const MPI_Datatype types[8] = {MPI_FLOAT, MPI_DOUBLE, MPI_SHORT, MPI_INT, MPI_LONG, MPI_UNSIGNED, MPI_INT8_T, MPI_UINT64_T};
    /* The same barrier for both, and one that gives way where ranks share cores. */
    apis[0].Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < calls; i++) {
        /* Empty calls time the passing on, which must be quick also for a call unlike the last. */
        if (c->out.count == 0 && c->kind == Allreduce) c->out.type = types[i % 8];
        c->comm = comms[i % 2];
        if (form == BLOCKING) make(api, c);
        else make_and_wait(api - apis, c);
        c->root = c->root + 1 < size ? c->root + 1 : 0;
    }
    apis[0].Barrier(MPI_COMM_WORLD);
    double each = (MPI_Wtime() - start) * 1e6 / calls;
    apis[0].Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return each;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }
static double median(double *values, int count) { return qsort(values, count, sizeof *values, ascending), values[count / 2]; }

static void measure(const char *name, int kind, size_t bytes, double microseconds, int ways) {
    static int counts[MOST_RANKS], starts[MOST_RANKS];
    int count = bytes / 4, is_vector = kind <= Allreduce || kind >= Scan, rank;
    size_t room = (size_t)count * (is_vector ? 1 : size) + 1;
    /* Kept between cases, since fresh pages take longer than the calls. */
    static float *in, *out;
    static size_t held;
    if (room > held) in = realloc(in, 4 * room), out = realloc(out, 4 * room), held = room;
    REQUIRE(in && out);
    for (size_t i = 0; i < room; i++) in[i] = out[i] = i % 5;
    for (int i = 0; i < size; i++) counts[i] = count, starts[i] = i * count;
    struct call c = {kind, 0, {in, count, counts, starts, MPI_FLOAT}, {out, count, counts, starts, MPI_FLOAT}, MPI_SUM, MPI_COMM_WORLD};
    if (form != BLOCKING) prepare(c, ways);

    /* The batches that find the number of calls also warm up. */
    double share = microseconds / BATCHES, times[3][BATCHES], each;
    for (int way = 0; way < ways; way++) batch(&apis[way], &c, 2);
    for (long calls = 2; calls * (each = batch(apis, &c, calls)) < share / 2;) calls *= 2;
    int batches = each > 16 * share ? 3 : each > 2 * share ? 7 : BATCHES, calls = ((int)(share / each) + 2) & ~1;
    for (int b = 0; b < batches; b++) {
        for (int k = 0; k < ways; k++) times[(b + k) % ways][b] = batch(&apis[(b + k) % ways], &c, calls);
        times[2][b] = times[ways - 1][b] / times[0][b];
    }
    REQUIRE(kind != Allreduce || count == 0 || out[count - 1] == size * in[count - 1]);
    for (int i = 0; form == PERSISTENT && i < 2 * ways; i++) MPI_Request_free(requesters[i / 2].requests + i % 2);
    MPI_Comm_rank(c.comm, &rank);
    if (rank == 0 && ways == 1) printf("%s %.4f\n", name, median(times[0], batches));
    if (rank == 0 && ways == 2)
        printf("%s %.4f %.4f %.3f\n", name, median(times[0], batches), median(times[1], batches), median(times[2], batches));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    REQUIRE(argc > 3 && size <= MOST_RANKS);
    apis[0] = (struct api){COLLECTIVES(AS_USUAL)}, apis[1] = (struct api){COLLECTIVES(AS_HOST)};
    comms[0] = comms[1] = MPI_COMM_WORLD;
    if (!strcmp(argv[1], "alternating")) MPI_Comm_dup(MPI_COMM_WORLD, &comms[1]);
    for (int a = 3; a < argc; a++) {
        char name[32];
        size_t bytes;
        int found = 0;
        REQUIRE(sscanf(argv[a], "%31[^:]:%zu", name, &bytes) == 2);
        while (strcasecmp(name, form_name(found % KINDS, found / KINDS))) REQUIRE(++found < KINDS * FORMS);
        int kind = found % KINDS;
        form = found / KINDS;
        REQUIRE(form == BLOCKING || is_even(kind));
        measure(argv[a], kind, bytes, atof(argv[2]) * 1000, strcmp(argv[1], "usual") ? 2 : 1);
    }
    MPI_Finalize();
}
