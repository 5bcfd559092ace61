/* mpi_hazards SCENE...: what a correct MPI program may do that hangs or misleads a careless layer
 * of collectives. Each rank prints "done". */
#include "mpi_host.h"
#include <math.h>
#include <pthread.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD
static int rank, size;

static void sum_on(MPI_Comm comm, int salt) {
    int ranks, own, sum;
    MPI_Comm_size(comm, &ranks), MPI_Comm_rank(comm, &own);
    own += salt;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, comm);
    REQUIRE(sum == ranks * (ranks - 1) / 2 + ranks * salt);
}

/* Thousands in turn, whose handles come round again with other members; then very many at once. */
static void many(void) {
    enum { IN_TURN = 2000, AT_ONCE = 1500 };
    static MPI_Comm comms[AT_ONCE];
    for (int i = 0; i < IN_TURN; i++) {
        int value = rank;
        MPI_Comm_split(WORLD, i % 7 == 0 ? rank : 0, i % 2 ? -rank : rank, comms);
        MPI_Bcast(&value, 1, MPI_INT, 0, *comms);
        REQUIRE(value == (i % 7 == 0 ? rank : i % 2 ? size - 1 : 0));
        MPI_Comm_free(comms);
    }
    for (int i = 0; i < AT_ONCE; i++) MPI_Comm_dup(WORLD, &comms[i]), sum_on(comms[i], i);
    /* The last is too late for a team of its own, until it has shown itself to be busy. */
    for (int i = 0; i < 100; i++) MPI_Barrier(comms[AT_ONCE - 1]);
    for (int i = 0; i < AT_ONCE; i++) sum_on(comms[i], i), MPI_Comm_free(&comms[i]);
}

enum { THREADS = 3 };
static MPI_Comm thread_comms[THREADS];
static pthread_barrier_t gate;

static void *work(void *number) {
    int me = (long)number, zero = 0, count = 50000, *data = malloc(count * sizeof *data);
    /* On rank 0 the first thread goes first, and elsewhere it waits for the second. */
    if (me == (rank != 0)) sum_on(thread_comms[me], 0);
    if (rank != 0) pthread_barrier_wait(&gate);
    if (me != (rank != 0)) sum_on(thread_comms[me], 0);
    for (int i = 0; i < 12; i++) {
        MPI_Comm copy;
        MPI_Comm_dup(thread_comms[me], &copy);
        sum_on(copy, 100 * me + i);
        for (int k = 0; k < count; k++) data[k] = rank == i % size ? k + me : -1;
        MPI_Bcast(data, count, MPI_INT, i % size, copy);
        for (int k = 0; k < count; k++) zero |= data[k] - k - me;
        MPI_Comm_free(&copy);
    }
    REQUIRE(!zero);
    free(data);
    return NULL;
}

static void threads(void) {
    pthread_t all[THREADS];
    pthread_barrier_init(&gate, NULL, THREADS);
    /* With their teams made, the threads wait inside the layer and not in the host. */
    for (long i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &thread_comms[i]), sum_on(thread_comms[i], 0);
    for (long i = 0; i < THREADS; i++) pthread_create(&all[i], NULL, work, (void *)i);
    for (long i = 0; i < THREADS; i++) pthread_join(all[i], NULL), MPI_Comm_free(&thread_comms[i]);
}

static void *flood(void *comm) {
    static char data[8000];
    for (int i = 0; i < 3000; i++) MPI_Bcast(data, sizeof data, MPI_BYTE, 0, *(MPI_Comm *)comm);
    return NULL;
}

/* On two ranks: one thread's broadcasts fill the link, and are read only once the other thread has
 * left a collective of its own. */
static void backlog(void) {
    MPI_Comm full;
    pthread_t thread;
    int word = 0;
    MPI_Comm_dup(WORLD, &full), sum_on(full, 0), sum_on(WORLD, 0);
    if (rank == 0) pthread_create(&thread, NULL, flood, &full);
    /* Rank 1 reads nothing during these, since it is their root. */
    for (int i = 0; i < 40; i++) {
        MPI_Bcast(&word, 1, MPI_INT, 1, WORLD);
        if (rank == 0) nanosleep(&(struct timespec){0, 10000000}, NULL), MPI_Send(&word, 1, MPI_INT, 1, 0, WORLD);
        else MPI_Recv(&word, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    if (rank == 0) pthread_join(thread, NULL);
    else flood(&full);
    MPI_Comm_free(&full);
}

/* Rank 1 cannot go on unless rank 0's MPI makes progress while that rank is in collectives. */
static void progress(void) {
    static int data[1 << 19];
    int count = 1 << 18, done = 0, *cell;
    MPI_Datatype gapped;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Win window;
    /* With gaps, so that the receiver cannot read it by itself. */
    MPI_Type_vector(count, 1, 2, MPI_INT, &gapped), MPI_Type_commit(&gapped);
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Isend(data, 1, gapped, 1, 0, WORLD, &request);
    if (rank == 1) MPI_Recv(data, count, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    if (rank == 0) MPI_Irecv(data, 1, MPI_INT, 1, 0, WORLD, &request);
    if (rank == 1) MPI_Issend(data, 1, MPI_INT, 0, 0, WORLD, &request);
    while (!done) {
        if (rank == 1) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, &done, 1, MPI_INT, MPI_MAX, WORLD);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Win_allocate(sizeof *cell, 1, MPI_INFO_NULL, WORLD, &cell, &window);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&(int){42}, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    REQUIRE(rank != 0 || *cell == 42);
    MPI_Win_unlock(rank, window);
    MPI_Win_free(&window), MPI_Type_free(&gapped);
}

/* Absolute addresses; and mistakes, which the host is to report. */
static void corners(void) {
    int first = rank, second = -rank, lengths[] = {1, 1}, pair[2] = {0, 0}, class;
    MPI_Aint places[2];
    MPI_Datatype both;
    MPI_Get_address(&first, places), MPI_Get_address(&second, places + 1);
    MPI_Type_create_hindexed(2, lengths, places, MPI_INT, &both), MPI_Type_commit(&both);
    if (rank == 0) MPI_Bcast(pair, 2, MPI_INT, 1, WORLD);
    else MPI_Bcast(MPI_BOTTOM, 1, both, 1, WORLD);
    REQUIRE(rank == 0 ? pair[0] == 1 && pair[1] == -1 : first == 1 && second == -1);
    pair[0] = 5, pair[1] = 6;
    if (rank == 0) MPI_Bcast(pair, 2, MPI_INT, 0, WORLD);
    else MPI_Bcast(MPI_BOTTOM, 1, both, 0, WORLD);
    REQUIRE(rank == 0 || (first == 5 && second == 6));
    MPI_Type_free(&both);

    MPI_Comm lenient;
    MPI_Comm_dup(WORLD, &lenient), MPI_Comm_set_errhandler(lenient, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Bcast(pair, 1, MPI_INT, size, lenient), &class);
    REQUIRE(class == MPI_ERR_ROOT);
    MPI_Error_class(MPI_Allreduce(&first, &second, 1, MPI_INT, MPI_OP_NULL, lenient), &class);
    REQUIRE(class == MPI_ERR_OP);
    sum_on(lenient, 3);
    MPI_Comm_free(&lenient);
}

static int out[8];
/* Requires the first four elements of `out` if `matters`, and fills it afresh. */
static void expect(int matters, int a, int b, int c, int d) {
    REQUIRE(!matters || !memcmp(out, (int[]){a, b, c, d}, 4 * sizeof *out));
    for (int i = 0; i < 8; i++) out[i] = -1;
}

/* On two ranks: blocks that overlap where they are written, on both ranks or on one. MPI forbids
 * them, and its libraries bear them. The ranks agree about the element that they share. */
static void overlaps(void) {
    int in[] = {rank + 1, rank + 2, rank + 1, rank + 2}, counts[] = {2, 2}, apart[] = {0, 2}, close[] = {0, 1};
    expect(0, 0, 0, 0, 0);
    for (int odd = 0; odd <= 2; odd++) {
        int is_odd = odd == rank || odd == 2, *starts = is_odd ? close : apart;
        int third = is_odd ? 3 : 2, fourth = is_odd ? -1 : 3;
        MPI_Allgatherv(in, 2, MPI_INT, out, counts, starts, MPI_INT, WORLD);
        expect(1, 1, 2, third, fourth);
        memcpy(out + starts[rank], in, 2 * sizeof *in);
        MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, out, counts, starts, MPI_INT, WORLD);
        expect(1, 1, 2, third, fourth);
        MPI_Gatherv(in, 2, MPI_INT, out, counts, starts, MPI_INT, 1, WORLD);
        expect(rank == 1, 1, 2, third, fourth);
        MPI_Alltoallv(in, counts, apart, MPI_INT, out, counts, starts, MPI_INT, WORLD);
        expect(1, 1, 2, third, fourth);
    }
}

/* On two ranks: one rank's block to itself differs from its place. The results are MPICH's. */
static void misfits(void) {
    int in[] = {10 * rank + 1, 10 * rank + 2, 10 * rank + 3, 10 * rank + 4}, class;
    int counts[] = {2, 2}, starts[] = {0, 2}, shorter[] = {2, 2 - rank};
    expect(0, 0, 0, 0, 0);
    MPI_Allgather(in, 2 - rank, MPI_INT, out, 2, MPI_INT, WORLD);
    expect(1, 1, 2, 11, -1);
    MPI_Allgatherv(in, 2 - rank, MPI_INT, out, counts, starts, MPI_INT, WORLD);
    expect(1, 1, 2, 11, -1);
    MPI_Gather(in, 2 * rank, MPI_INT, out, 2, MPI_INT, 0, WORLD);
    expect(rank == 0, -1, -1, 11, 12);
    MPI_Gatherv(in, 2, MPI_INT, out, (int[]){0, 2}, starts, MPI_INT, 0, WORLD);
    expect(rank == 0, -1, -1, 11, 12);
    MPI_Scatterv(in, counts, starts, MPI_INT, out, 3 - rank, MPI_INT, 0, WORLD);
    expect(1, 1 + 2 * rank, 2 + 2 * rank, -1, -1);
    MPI_Alltoallv(in, shorter, starts, MPI_INT, out, counts, starts, MPI_INT, WORLD);
    expect(1, 1 + 2 * rank, 2 + 2 * rank, 11 + 2 * rank, rank ? -1 : 12);

    MPI_Comm lenient;
    MPI_Comm_dup(WORLD, &lenient), MPI_Comm_set_errhandler(lenient, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Gatherv(in, 3 - rank, MPI_INT, out, counts, starts, MPI_INT, 0, lenient), &class);
    REQUIRE(class == (rank ? MPI_SUCCESS : MPI_ERR_TRUNCATE));
    sum_on(lenient, 3);
    MPI_Comm_free(&lenient);
}

/* Rank 0 alone makes a call that is passed on, and then all make it on the same handle's next owner. */
static void reborn(void) {
    int returns = 0;
    for (int i = 0; i < 16; i++) {
        MPI_Comm alone, all;
        MPI_Comm_split(WORLD, rank, 0, &alone);
        MPI_Comm handle = alone;
        /* The first call makes the communicator's record, and the second notes it as passed on. */
        for (int k = 0; rank == 0 && k < 3; k++) sum_on(alone, k), MPI_Barrier(alone);
        MPI_Comm_free(&alone);
        MPI_Comm_split(WORLD, 0, rank, &all);
        returns += !memcmp(&all, &handle, sizeof all);
        for (int k = 0; k < 3; k++) sum_on(all, i), MPI_Barrier(all);
        MPI_Comm_free(&all);
    }
    /* Otherwise nothing was tested. */
    REQUIRE(rank != 0 || returns > 0);
}

/* On two ranks, of which rank 0 gives ints and rank 1 a derived type: short scatters, which Open MPI
 * keeps, and then a long one. What a rank is to ignore says the opposite about the size. */
static void growing(void) {
    enum { FEW = 2, MANY = 1024 };
    static int blocks[2 * MANY], own[MANY];
    MPI_Datatype pair;
    MPI_Type_contiguous(2, MPI_INT, &pair), MPI_Type_commit(&pair);
    MPI_Datatype type = rank ? pair : MPI_INT;
    for (int i = 0; i < 24; i++) {
        int ints = i % 6 < 5 ? FEW : MANY, count = rank ? ints / 2 : ints, other = FEW + MANY - ints, root = i / 6 % 2;
        for (int k = 0; k < 2 * ints; k++) blocks[k] = rank == root ? i + k : -1;
        if (rank == root) MPI_Scatter(blocks, count, type, MPI_IN_PLACE, other, MPI_INT, root, WORLD);
        else MPI_Scatter(NULL, other, MPI_INT, own, count, type, root, WORLD);
        for (int k = 0; rank != root && k < ints; k++) REQUIRE(own[k] == i + rank * ints + k);
    }
    MPI_Type_free(&pair);
}

/* Rank 0 makes its last call from inside MPI_Finalize, and the others before it. */
static int farewell(MPI_Comm comm, int key, void *value, void *extra) { return sum_on(WORLD, 9), MPI_SUCCESS; }
static void finalize(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, farewell, &key, NULL);
    if (rank == 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    else sum_on(WORLD, 9);
}

/* Rank 0's buffers lie on the device of mock_cuda.c, which MOCK names, and the others' do not. */
static void device(void) {
    void *driver = dlopen(getenv("MOCK"), RTLD_NOW);
    REQUIRE(driver);
    void *(*allocate)(size_t) = dlsym(driver, "mock_allocate"), *(*view)(void *) = dlsym(driver, "mock_view");
    int *buffer = rank ? malloc(size * sizeof(int)) : allocate(size * sizeof(int)), *seen = rank ? buffer : view(buffer);
    for (int i = 0; i < size; i++) seen[i] = i + 1;
    MPI_Allreduce(MPI_IN_PLACE, buffer, size, MPI_INT, MPI_SUM, WORLD);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, buffer, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(seen[0] == (rank + 1) * size * size);
}

/* Sums that round differently in each order; and a maximum of NaN, which MPI leaves open. */
static void rounding(void) {
    float values[999], results[999];
    for (int i = 0; i < 999; i++) values[i] = ldexpf((i * 7 + rank * 13) % 31 - 15.3f, (i * (rank + 3)) % 24);
    MPI_Allreduce(values, results, 999, MPI_FLOAT, MPI_SUM, WORLD);
    MPI_Allreduce(values, results, 999, MPI_FLOAT, MPI_PROD, WORLD);
}
static void not_a_number(void) {
    double values[2] = {rank == 0 ? NAN : 1, rank == 1 ? NAN : 1};
    MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_DOUBLE, MPI_MAX, WORLD);
}

/* Many equal calls in place, as in a solver. Rank 0 prints the sums of floats, which show their order. */
static void repeated(void) {
    double total = 0;
    for (int i = 0; i < 200; i++) {
        long exact[2] = {rank, i};
        float inexact = ldexpf((i * 7 + rank * 13) % 31 - 15.3f, (i * (rank + 3)) % 24);
        MPI_Allreduce(MPI_IN_PLACE, exact, 2, MPI_LONG, MPI_SUM, WORLD);
        MPI_Allreduce(MPI_IN_PLACE, &inexact, 1, MPI_FLOAT, MPI_SUM, WORLD);
        REQUIRE(exact[0] == size * (size - 1) / 2 && exact[1] == size * i);
        total += inexact;
    }
    if (rank == 0) printf("%a\n", total);
}

/* Each rank sends the front of its receive buffer, where rank 0's block then lands. */
static void aliased(void) {
    int all[size];
    all[0] = 100 + rank;
    MPI_Allgather(all, 1, MPI_INT, all, 1, MPI_INT, WORLD);
    for (int i = 0; i < size; i++) REQUIRE(all[i] == 100 + i);
}

/* Non-blocking calls must advance while rank 0 is blocked in a receive, behind a blocking collective,
 * and after their communicator is freed. They may be completed in any order. */
static void overlapped(void) {
    enum { LONG = 300000 };
    static int many[LONG];
    int one = rank, sum, done = 0;
    MPI_Request requests[3];
    MPI_Status statuses[2];
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm), sum_on(comm, 0);
    for (int turn = 0; turn < 3; turn++) {
        for (int i = 0; i < LONG; i++) many[i] = i + rank;
        MPI_Iallreduce(MPI_IN_PLACE, many, LONG, MPI_INT, MPI_MAX, comm, requests);
        MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm, requests + 1);
        MPI_Ibarrier(comm, requests + 2);
        if (turn == 1) sum_on(comm, 5);
        if (turn == 2) MPI_Comm_free(&comm);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        for (done = 0; !done;) MPI_Test(requests + 2, &done, MPI_STATUS_IGNORE);
        REQUIRE(MPI_Waitall(2, requests, statuses) == MPI_SUCCESS && requests[0] == MPI_REQUEST_NULL);
        if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        REQUIRE(sum == size * (size - 1) / 2);
        for (int i = 0; i < LONG; i++) REQUIRE(many[i] == i + size - 1);
    }
}

static void *wait_for(void *request) {
    REQUIRE(MPI_Wait(request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    return NULL;
}

/* One thread starts a call and another waits for it, as OpenMP's tasks may. The standard asks for
 * MPI_THREAD_SERIALIZED then, but MPI libraries accept it without. */
static void handed_over(void) {
    int own = rank + 1, sum = 0;
    MPI_Request request;
    pthread_t waiter;
    sum_on(WORLD, 0);
    /* Rank 1 starts later, so rank 0's call cannot end at once. */
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Iallreduce(&own, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    pthread_create(&waiter, NULL, wait_for, &request), pthread_join(waiter, NULL);
    REQUIRE(sum == size * (size + 1) / 2);
}

/* Makes a call's request. Rank 0 spells an allreduce with a large count, which the layer has even where
 * the MPI does not. */
static void request_call(int form, const struct call *c, MPI_Request *request) {
    const char *suffix = rank == 0 && c->kind == Allreduce ? "_c" : "";
    REQUIRE(!make_request(usual_function(c->kind, form, suffix), form, c, request));
}

enum { CALLS = 100, REQUESTS = CALLS + 3, WAYS = 6 };

static void complete_all(int way, MPI_Request requests[REQUESTS]) {
    MPI_Status statuses[REQUESTS];
    int places[REQUESTS], left = REQUESTS, ended = 1, flag = 0;
    for (; left > 0; left -= ended) {
        if (way == 0) MPI_Waitall(ended = REQUESTS, requests, statuses);
        if (way == 1) MPI_Waitany(REQUESTS, requests, places, statuses);
        if (way == 2) MPI_Testsome(REQUESTS, requests, &ended, places, statuses);
        if (way == 3) MPI_Wait(&requests[left - 1], statuses);
        if (way == 4) MPI_Testall(REQUESTS, requests, &flag, statuses), ended = flag ? REQUESTS : 0;
        if (way == 5) MPI_Waitsome(REQUESTS, requests, &ended, places, statuses);
        REQUIRE(ended >= 0);
    }
    for (int i = 0; i < REQUESTS; i++) REQUIRE(requests[i] == MPI_REQUEST_NULL);
}

/* Many calls at once on two communicators, among the MPI's own requests, must give the MPI's results.
 * One rank stays in a receive until the next has completed them, and then does so in another way. */
static void outstanding(void) {
    const struct api host = {COLLECTIVES(AS_HOST)};
    const int kinds[] = {Allreduce, Reduce, Barrier, Scan, Exscan}, counts[] = {1, 3, 200, 2, 40000, 1, 5000};
    for (int turn = 0; turn < WAYS; turn++) {
        int *memory[CALLS], news = rank + turn, from_left = -1, next = (rank + 1) % size;
        int left = (rank + size - 1) % size, blocked = turn % size;
        struct call calls[CALLS];
        MPI_Request requests[REQUESTS];
        MPI_Comm comms[2] = {WORLD};
        MPI_Comm_dup(WORLD, &comms[1]), sum_on(comms[0], 0), sum_on(comms[1], 0);
        for (int i = 0; i < CALLS; i++) {
            /* The input, the output and the MPI's result lie one after the other. */
            int count = counts[(i + turn) % 7], *input = memory[i] = calloc(3 * count, sizeof(int));
            for (int j = 0; j < count; j++) input[j] = (i * 31 + j * 7 + rank * 13 + turn) % 101;
            struct call *c = &calls[i];
            *c = (struct call){.kind = kinds[i % 5], .root = i / 5 % size, .in = {input},
                               .out = {input + 2 * count, count, .type = MPI_INT},
                               .op = i % 4 ? MPI_SUM : MPI_MAX, .comm = comms[i % 5 < 4 && i / 3 % 2]};
            make(&host, c);
            c->out.buffer = input + count;
            if (i % 3 == 0 && (c->kind != Reduce || c->root == rank))
                memcpy(c->out.buffer, input, count * sizeof *input), c->in.buffer = MPI_IN_PLACE;
        }
        MPI_Irecv(&from_left, 1, MPI_INT, left, 1, WORLD, &requests[CALLS]);
        for (int i = 0; i < CALLS; i++) {
            request_call(NON_BLOCKING, &calls[i], &requests[i]);
            if (i == 10) MPI_Ibcast(&news, 1, MPI_INT, 0, WORLD, &requests[CALLS + 1]);
            if (i == 20) sum_on(comms[turn % 2], i);
        }
        MPI_Isend(&rank, 1, MPI_INT, next, 1, WORLD, &requests[CALLS + 2]);
        /* Open MPI 4 crashes if a call of its own is pending on a freed communicator. So this is
         * a choice, and exscan, which is never taken, keeps to the world. */
        if (turn % 2 && getenv("FREE_EARLY")) MPI_Comm_free(&comms[1]);
        if (rank == blocked) MPI_Recv(NULL, 0, MPI_INT, next, 0, WORLD, MPI_STATUS_IGNORE);
        complete_all((rank == blocked ? turn + 3 : turn) % WAYS, requests);
        if (left == blocked) MPI_Send(NULL, 0, MPI_INT, left, 0, WORLD);
        REQUIRE(news == turn && from_left == left);
        for (int i = 0; i < CALLS; i++) {
            int kind = calls[i].kind, count = calls[i].out.count;
            int has_result = kind == Reduce ? rank == calls[i].root : kind == Exscan ? rank > 0 : kind != Barrier;
            REQUIRE(!has_result || !memcmp(memory[i] + count, memory[i] + 2 * count, count * sizeof(int)));
            free(memory[i]);
        }
        if (comms[1] != MPI_COMM_NULL) MPI_Comm_free(&comms[1]);
    }
}

/* More persistent calls than get teams, on a communicator that is freed first. The ranks start them in
 * opposite orders, among persistent messages, and rank 0 is then blocked in a receive. One is never freed. */
static void persistent(void) {
    enum { MADE = 70, ALL = MADE + 2 };
    static int values[MADE], sums[MADE];
    int from_left, index;
    MPI_Request requests[ALL];
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    for (int i = 0; i < MADE; i++) {
        struct call c = {i % 10 ? Allreduce : Barrier, 0, {values + i}, {sums + i, 1, .type = MPI_INT}, MPI_SUM, i < 64 ? comm : WORLD};
        request_call(PERSISTENT, &c, requests + i);
    }
    MPI_Comm_free(&comm);
    MPI_Recv_init(&from_left, 1, MPI_INT, (rank + size - 1) % size, 1, WORLD, requests + MADE);
    MPI_Send_init(values + 1, 1, MPI_INT, (rank + 1) % size, 1, WORLD, requests + MADE + 1);
    for (int turn = 0; turn < 3; turn++) {
        for (int i = 0; i < MADE; i++) values[i] = turn * i + rank;
        if (rank == 0) MPI_Startall(ALL, requests), MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        else for (int i = ALL - 1; i >= 0; i--) MPI_Start(requests + i);
        for (int i = 0; i < ALL; i++) {
            REQUIRE(!MPI_Waitany(ALL, requests, &index, MPI_STATUS_IGNORE) && index != MPI_UNDEFINED);
            REQUIRE(index >= MADE || index % 10 == 0 || sums[index] == size * turn * index + size * (size - 1) / 2);
        }
        if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        REQUIRE(from_left == turn + (rank + size - 1) % size);
    }
    for (int i = 1; i < ALL; i++) MPI_Request_free(requests + i);
    /* The host gives their handles to these, which are no collectives. */
    for (int i = 1; i < ALL; i++) MPI_Send_init(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, WORLD, requests + i);
    for (int i = 1; i < ALL; i++) MPI_Start(requests + i), MPI_Wait(requests + i, MPI_STATUS_IGNORE), MPI_Request_free(requests + i);
}

/* On two ranks, non-blocking: absolute addresses, and a rank's block that is shorter than its place. */
static void odd_requests(void) {
    int first = rank, second = -rank, lengths[] = {1, 1}, in[] = {10 * rank + 1, 10 * rank + 2};
    MPI_Aint places[2];
    MPI_Datatype both;
    MPI_Request request;
    MPI_Get_address(&first, places), MPI_Get_address(&second, places + 1);
    MPI_Type_create_hindexed(2, lengths, places, MPI_INT, &both), MPI_Type_commit(&both);
    sum_on(WORLD, 0);
    MPI_Ibcast(MPI_BOTTOM, 1, both, 1, WORLD, &request), MPI_Type_free(&both), MPI_Wait(&request, MPI_STATUS_IGNORE);
    REQUIRE(*(volatile int *)&first == 1 && *(volatile int *)&second == -1);
    expect(0, 0, 0, 0, 0);
    MPI_Iallgather(in, 2 - rank, MPI_INT, out, 2, MPI_INT, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect(1, 1, 2, 11, -1);
}

/* On two ranks: rank 1's block to itself is too long, so its persistent call must not succeed. */
static void cut_short(void) {
    MPI_Request request;
    request_call(PERSISTENT, &(struct call){Allgather, 0, {(int[3]){0}, 2 + rank, .type = MPI_INT}, {out, 2, .type = MPI_INT}, .comm = WORLD}, &request);
    MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_Request_free(&request);
}

static void plain(void) {
    MPI_Comm node;
    MPI_Bcast(&(int){0}, 1, MPI_INT, 0, WORLD);
    sum_on(WORLD, 0);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Barrier(node), MPI_Comm_free(&node);
}

int main(int argc, char **argv) {
#define SCENE(name) {#name, name}
    const struct { const char *name; void (*run)(void); } scenes[] = {
        SCENE(many), SCENE(threads), SCENE(backlog), SCENE(progress), SCENE(corners), SCENE(finalize),
        SCENE(device), SCENE(rounding), SCENE(not_a_number), SCENE(reborn), SCENE(growing), SCENE(plain),
        SCENE(overlaps), SCENE(misfits), SCENE(repeated), SCENE(aliased), SCENE(overlapped),
        SCENE(outstanding), SCENE(persistent), SCENE(odd_requests), SCENE(cut_short),
        SCENE(handed_over)};
    int wanted = argc > 1 && !strcmp(argv[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;
    MPI_Init_thread(&argc, &argv, wanted, &given);
    REQUIRE(given >= wanted);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    for (int a = 1; a < argc; a++) {
        size_t i = 0;
        while (strcmp(argv[a], scenes[i].name)) REQUIRE(++i < sizeof scenes / sizeof *scenes);
        scenes[i].run();
    }
    MPI_Finalize();
    puts("done");
}
