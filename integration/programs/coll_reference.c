/* Runs every collective against a serial reference: coll_reference COUNT...
 *
 * Each runs in place and not, blocking and as a request, with a sum and with an operation that
 * does not commute; then all runs again on teams that hold every other rank, in reverse. Built
 * with -DDEVICE, the buffers belong to the mock CUDA driver. */
#include "coll_test.h"

#ifdef DEVICE
void *mock_allocate(size_t bytes), mock_free(void *device);
uint64_t *mock_view(void *device);
#else
#define mock_allocate(bytes) malloc((bytes) + 1)
#define mock_free free
#define mock_view(memory) ((uint64_t *)(memory))
#endif

enum kind { BCAST, REDUCE, ALLREDUCE, SCAN, EXSCAN, GATHER, ALLGATHER, SCATTER, REDUCE_SCATTER, ALLTOALL,
            GATHERV, ALLGATHERV, SCATTERV, REDUCE_SCATTERV, ALLTOALLV, KINDS };
enum { MOST_RANKS = 64 };

/* The case that is running. */
static enum kind kind;
static size_t count;
static int turn, root, in_place, ordered;
static prun_op *composition;

/* The two halves stand for x -> ax + b. */
static uint64_t combine(uint64_t f, uint64_t g) {
    uint32_t a = (f >> 32) * (g >> 32), b = (f >> 32) * (uint32_t)g + (uint32_t)f;
    return ordered ? (uint64_t)a << 32 | b : f + g;
}

static void compose(void *to, const void *left, const void *right, size_t n, void *context) {
    EXPECT(context == &composition);
    for (size_t i = 0; i < n; i++) ((uint64_t *)to)[i] = combine(((const uint64_t *)left)[i], ((const uint64_t *)right)[i]);
}

/* Element i of the block that `from` has for `to`. */
static uint64_t value(int from, int to, size_t i) { return mix(mix(turn * 4096 + from * MOST_RANKS + to) + i) | 1ull << 32; }

static uint64_t reduced(int ranks, int to, size_t i) {
    uint64_t result = value(0, to, i);
    for (int from = 1; from < ranks; from++) result = combine(result, value(from, to, i));
    return result;
}

static int gathers(void) { return kind == GATHER || kind == GATHERV || kind == ALLGATHER || kind == ALLGATHERV; }
static int scatters(void) { return kind == SCATTER || kind == SCATTERV || kind == REDUCE_SCATTER || kind == REDUCE_SCATTERV; }
static int swaps(void) { return kind == ALLTOALL || kind == ALLTOALLV; }

/* Elements from one rank to another: uneven and sometimes none for the v forms. */
static size_t length(int from, int to) {
    if (kind < GATHERV) return count;
    int key = gathers() ? from : scatters() ? to : in_place ? from + to : 2 * from + to;
    return mix(turn + key) % 4 * count / 3;
}

/* Lays out a block for each rank, backwards and with gaps for the v forms. Returns their end. */
static size_t lay_out(size_t *counts, size_t *offsets, int sending) {
    size_t end = 0;
    for (int k = 0; k < size; k++) {
        int peer = kind < GATHERV ? k : size - 1 - k;
        counts[peer] = sending ? length(rank, peer) : length(peer, rank);
        offsets[peer] = end;
        end += counts[peer] + (kind >= GATHERV);
    }
    return end;
}

static uint64_t expected(int block, size_t i) {
    switch (kind) {
    case BCAST: return value(root, 0, i);
    case REDUCE: case ALLREDUCE: return reduced(size, 0, i);
    case SCAN: return reduced(rank + 1, 0, i);
    case EXSCAN: return reduced(rank, 0, i);
    case SCATTER: case SCATTERV: return value(root, rank, i);
    case REDUCE_SCATTER: case REDUCE_SCATTERV: return reduced(size, rank, i);
    case ALLTOALL: case ALLTOALLV: return value(block, rank, i);
    default: return value(block, 0, i);
    }
}

struct side { int blocks; size_t counts[MOST_RANKS], offsets[MOST_RANKS], end; };

static int call(const void *in, const struct side *s, void *out, const struct side *r, prun_coll_request **q) {
    const prun_op *op = ordered ? composition : PRUN_SUM;
    const prun_datatype t = PRUN_UINT64;
    size_t own = length(rank, rank);
    switch (kind) {
    case BCAST: return prun_bcast(team, in, out, count, t, root, q);
    case REDUCE: return prun_reduce(team, in, out, count, t, op, root, q);
    case ALLREDUCE: return prun_allreduce(team, in, out, count, t, op, q);
    case SCAN: return prun_scan(team, in, out, count, t, op, q);
    case EXSCAN: return prun_exscan(team, in, out, count, t, op, q);
    case GATHER: return prun_gather(team, in, out, count, t, root, q);
    case ALLGATHER: return prun_allgather(team, in, out, count, t, q);
    case SCATTER: return prun_scatter(team, in, out, count, t, root, q);
    case REDUCE_SCATTER: return prun_reduce_scatter(team, in, out, count, t, op, q);
    case ALLTOALL: return prun_alltoall(team, in, out, count, t, q);
    case GATHERV: return prun_gatherv(team, in, own, out, rank == root ? r->counts : NULL, r->offsets, t, root, q);
    case ALLGATHERV: return prun_allgatherv(team, in, out, r->counts, r->offsets, t, q);
    case SCATTERV: return prun_scatterv(team, in, rank == root ? s->counts : NULL, s->offsets, out, own, t, root, q);
    case REDUCE_SCATTERV: return prun_reduce_scatterv(team, in, s->counts, s->offsets, out, t, op, q);
    default: return prun_alltoallv(team, in, s->counts, s->offsets, out, r->counts, r->offsets, t, q);
    }
}

static void run_case(int as_request) {
    size_t own = length(rank, rank);
    struct side sent = {1, {own}, {0}, own}, received = sent;
    if (scatters() || swaps()) sent.blocks = size, sent.end = lay_out(sent.counts, sent.offsets, 1);
    if (gathers() || swaps()) received.blocks = size, received.end = lay_out(received.counts, received.offsets, 0);
    if (rank != root && (kind == SCATTER || kind == SCATTERV)) sent.blocks = sent.end = 0;
    if (rank != root && (kind == GATHER || kind == GATHERV || kind == REDUCE)) received.blocks = received.end = 0;
    if (rank == 0 && kind == EXSCAN) received.blocks = 0;
    if (in_place && gathers() && received.blocks) sent.offsets[0] = received.offsets[rank];
    if (in_place && scatters() && sent.blocks) received.offsets[0] = sent.offsets[rank];

    size_t end = (sent.end > received.end ? sent.end : received.end) + 1;
    void *output = mock_allocate(8 * end), *input = in_place ? output : mock_allocate(8 * end);
    uint64_t *out = mock_view(output), *in = mock_view(input), *wanted = malloc(8 * end);
    prun_coll_request *request = NULL;
    if (as_request) OK(call(in_place ? PRUN_IN_PLACE : input, &sent, output, &received, &request));
    for (int post = 0; post <= as_request; post++) {
        memset(out, 0x5a, 8 * end);
        for (int b = 0; b < sent.blocks; b++)
            for (size_t i = 0; i < sent.counts[b]; i++) in[sent.offsets[b] + i] = value(rank, b, i);
        memcpy(wanted, out, 8 * end);
        for (int b = 0; b < received.blocks; b++)
            for (size_t i = 0; i < received.counts[b]; i++) wanted[received.offsets[b] + i] = expected(b, i);
        if (as_request) {
            OK(prun_coll_post(request));
            for (int done = post; !done;) OK(prun_coll_test(request, &done));
            OK(prun_coll_wait(request));
        } else {
            OK(call(in_place ? PRUN_IN_PLACE : input, &sent, output, &received, NULL));
        }
        for (size_t i = 0; i < end; i++)
            if (out[i] != wanted[i])
                FAIL("kind %d, count %zu, root %d, in place %d, ordered %d: element %zu is wrong", kind, count, root, in_place, ordered, i);
    }
    prun_coll_free(request);
    if (!in_place) mock_free(input);
    mock_free(output);
    free(wanted);
}

static void run_all(int counts, char **texts) {
    for (int c = 0; c < counts; c++) {
        count = strtoul(texts[c], NULL, 10);
        for (kind = 0; kind < KINDS; kind++)
            for (in_place = 0; in_place < 2; in_place++) {
                uint64_t dice = mix(++turn) >> 8;
                root = dice / 16 % size;
                ordered = dice % 4 == 0;
                run_case(dice / 4 % 4 == 0);
            }
        OK(prun_barrier(team, NULL));
    }
}

int main(int argc, char **argv) {
    join();
    EXPECT(size <= MOST_RANKS);
    OK(prun_op_create(compose, &composition, 8, 0, &composition));
    run_all(argc - 1, argv + 1);

    prun_team *world = team, *half;
    OK(prun_team_split(world, rank % 2, -rank, &half));
    use(half);
    run_all(1, argv + 1);
    prun_team_free(half);

    use(world);
    OK(prun_barrier(team, NULL));
    if (rank == 0) printf("all right on %d ranks\n", size);
    prun_op_free(composition);
    prun_team_free(world);
}
