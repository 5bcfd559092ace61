/* mpi_differ SEED STEPS [alike|requests]: makes random collective calls, each through whatever is preloaded and
 * again straight to the MPI, and compares every byte of the buffers, gaps and margins too.
 *
 * The ranks draw the same call, but each its own datatypes, gaps and spelling. Arguments that do not
 * matter on a rank are garbage. Operands are small, so that no order of reduction rounds.
 *
 * Open MPI's and Intel MPI's blocking calls can hang if datatypes differ between ranks, since each
 * rank chooses the algorithm by its own. So some results come from the MPI's non-blocking calls; and
 * `alike` leaves out derived types, for runs in which any call may be passed on. With `requests`,
 * the calls through the layer are non-blocking or persistent where it has those. */
#include "mpi_host.h"

enum { MOST_RANKS = 16, COMMS = 6, MARGIN = 64, UNIT = 6 };
static uint64_t common, own;
static struct api usual, host;
static int alike, requests;

/* On a duplicate: after one in which a rank has nothing to do, Open MPI 4.1 hangs in the next. */
#define WAITED(call, ...)                                                                        \
    MPI_Request request;                                                                         \
    return MPI_Comm_dup(comm, &comm) || call(__VA_ARGS__, &request) ||                           \
           MPI_Wait(&request, MPI_STATUS_IGNORE) || MPI_Comm_free(&comm)
static int bcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    WAITED(((__typeof__(MPI_Ibcast) *)host_function("PMPI_Ibcast")), data, count, type, root, comm);
}
static int allgatherv(const void *in, int count, MPI_Datatype from, void *out, const int *counts, const int *starts,
                      MPI_Datatype to, MPI_Comm comm) {
    WAITED(MPI_Iallgatherv, in, count, from, out, counts, starts, to, comm);
}
static int exchange(const void *in, const int *sent, const int *sent_at, MPI_Datatype from, void *out,
                     const int *counts, const int *starts, MPI_Datatype to, MPI_Comm comm) {
    WAITED(MPI_Ialltoallv, in, sent, sent_at, from, out, counts, starts, to, comm);
}
/* In place, Open MPI 5's gives wrong results for some derived types; so it is sent a packed copy. */
static int alltoallv(const void *in, const int *sent, const int *sent_at, MPI_Datatype from, void *out,
                     const int *counts, const int *starts, MPI_Datatype to, MPI_Comm comm) {
    if (in != MPI_IN_PLACE) return exchange(in, sent, sent_at, from, out, counts, starts, to, comm);
    static char packed[MOST_RANKS * 8192 * UNIT * sizeof(double)];
    int bytes[MOST_RANKS], at[MOST_RANKS], ranks, end = 0;
    MPI_Aint lower, extent;
    MPI_Comm_size(comm, &ranks), MPI_Type_get_extent(to, &lower, &extent);
    for (int i = 0; i < ranks; i++) {
        at[i] = end;
        MPI_Pack((char *)out + starts[i] * extent, counts[i], to, packed, sizeof packed, &end, comm);
        bytes[i] = end - at[i];
    }
    return exchange(packed, bytes, at, MPI_PACKED, out, counts, starts, to, comm);
}

static unsigned draw(uint64_t *state, unsigned below) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z >> 32) % below;
}

/* Mostly short, now and then longer than any slot or eager message, and sometimes 0. */
static int length(int most) { return draw(&common, 8) ? 1 + draw(&common, most >> draw(&common, 3) * 6) : 0; }

/* A buffer, its twin for the host, and where in each the call's pointer stands. */
struct memory {
    char *ours, *theirs;
    size_t bytes, origin;
};

static struct memory allocate(size_t bytes) {
    struct memory m = {malloc(bytes + 2 * MARGIN), malloc(bytes + 2 * MARGIN), bytes + 2 * MARGIN, MARGIN};
    unsigned value = draw(&own, 1 << 30);
    for (size_t i = 0; i < m.bytes; i++) m.ours[i] = (value = value * 1664525 + 1013904223) >> 24;
    return m;
}

/* One of several types whose signature is a run of `base`, with how many of those it holds. */
static MPI_Datatype disguise(MPI_Datatype base, int *holds) {
    MPI_Datatype type;
    int size, backwards[] = {1, 0}, late[] = {1, 2, 4};
    MPI_Type_size(base, &size);
    switch (alike ? 9 : draw(&own, 10)) {
    case 0: MPI_Type_contiguous(*holds = 2, base, &type); break;
    case 1: MPI_Type_vector(*holds = 3, 1, 2, base, &type); break;
    case 2: MPI_Type_create_indexed_block(*holds = 2, 1, backwards, base, &type); break;
    case 3: MPI_Type_create_indexed_block(*holds = 3, 1, late, base, &type); break;
    case 4: *holds = 1, MPI_Type_create_resized(base, 0, 2 * size, &type); break;
    default: *holds = 1; return base;
    }
    MPI_Type_commit(&type);
    return type;
}

/* Describes `blocks` blocks of so many units each. With `uneven` they have gaps and any order. */
static struct memory lay_out(struct side *side, MPI_Datatype base, const int *units, int blocks, int uneven) {
    int holds, end = 0, backwards = draw(&own, 2), before = uneven * draw(&own, 3);
    MPI_Aint lower, extent;
    side->type = disguise(base, &holds);
    MPI_Type_get_extent(side->type, &lower, &extent);
    side->count = units[0] * UNIT / holds;
    for (int k = 0; k < blocks; k++) {
        int i = backwards ? blocks - 1 - k : k;
        side->starts[i] = (end += uneven * draw(&own, 3)) - before;
        end += side->counts[i] = units[i] * UNIT / holds;
    }
    struct memory m = allocate((end + before) * extent + lower);
    m.origin += before * extent;
    return m;
}

static void release(MPI_Datatype type, MPI_Datatype base) {
    if (type != base && type != MPI_DATATYPE_NULL) MPI_Type_free(&type);
}

static void garble(struct side *side, void *buffer) { *side = (struct side){buffer, -7, NULL, NULL, MPI_DATATYPE_NULL}; }

/* The spelling with large counts, for some collectives. The layer offers it under any MPI. */
static int make_large(const struct call *c, int ranks) {
    MPI_Count counts[2][MOST_RANKS];
    MPI_Aint starts[2][MOST_RANKS];
    char name[40];
    snprintf(name, sizeof name, "MPI_%s_c", kind_names[c->kind]);
    int (*large)() = dlsym(RTLD_DEFAULT, name);
    for (int i = 0; i < ranks; i++) {
        if (c->in.counts) counts[0][i] = c->in.counts[i], starts[0][i] = c->in.starts[i];
        if (c->out.counts) counts[1][i] = c->out.counts[i], starts[1][i] = c->out.starts[i];
    }
#define WIDE_UNEVEN(side, i) c->side.buffer, c->side.counts ? counts[i] : NULL, c->side.counts ? starts[i] : NULL, c->side.type
    switch (large ? c->kind : Barrier) {
    case Bcast: return large(WIDE(out), c->root, c->comm);
    case Allreduce: case Scan: return large(c->in.buffer, WIDE(out), c->op, c->comm);
    case Gatherv: return large(WIDE(in), WIDE_UNEVEN(out, 1), c->root, c->comm);
    case Scatterv: return large(WIDE_UNEVEN(in, 0), WIDE(out), c->root, c->comm);
    case Allgather: return large(WIDE(in), WIDE(out), c->comm);
    case Alltoallv: return large(WIDE_UNEVEN(in, 0), WIDE_UNEVEN(out, 1), c->comm);
    case Reduce_scatter: return large(c->in.buffer, c->out.buffer, counts[1], c->out.type, c->op, c->comm);
    default: return make(&usual, c);
    }
}

/* Makes a call in a form with a request, and frees its derived types as early as MPI allows. A
 * persistent one first runs on zeros, and only then on the data. */
static void make_with_request(struct call c, struct memory in, struct memory out) {
    int form = NON_BLOCKING + draw(&common, HAS_PERSISTENT ? 2 : 1), counts[3], combiner, is_copy[2] = {0};
    void *large = draw(&own, 4) ? NULL : usual_function(c.kind, form, "_c");
    MPI_Datatype *types[] = {&c.in.type, &c.out.type};
    MPI_Request request;
    for (int i = 0; i < 2; i++) {
        if (!*types[i] || *types[i] == MPI_DATATYPE_NULL) continue;
        MPI_Type_get_envelope(*types[i], counts, counts + 1, counts + 2, &combiner);
        if ((is_copy[i] = combiner != MPI_COMBINER_NAMED)) MPI_Type_dup(*types[i], types[i]);
    }
    /* Only a blocking call gives the communicator its team. */
    MPI_Barrier(c.comm);
    REQUIRE(!make_request(large ? large : usual_function(c.kind, form, ""), form, &c, &request));
    for (int i = 0; i < 2; i++)
        if (is_copy[i]) MPI_Type_free(types[i]);
    if (form == PERSISTENT) {
        memset(in.ours, 0, in.bytes), memset(out.ours, 0, out.bytes);
        REQUIRE(!MPI_Start(&request) && !MPI_Wait(&request, MPI_STATUS_IGNORE));
        memcpy(in.ours, in.theirs, in.bytes), memcpy(out.ours, out.theirs, out.bytes);
    }
    REQUIRE(form != PERSISTENT || !MPI_Startall(1, &request));
    REQUIRE(!MPI_Wait(&request, MPI_STATUS_IGNORE) && (form != PERSISTENT || !MPI_Request_free(&request)));
}

/* Makes the call both ways. A side whose buffer is `USED` gets its memory. Beyond `defined` bytes,
 * MPI leaves the output open. */
static char USED[1];
static void compare(struct call c, struct memory in, struct memory out, int ranks, size_t defined) {
    struct call twin = c;
    memcpy(in.theirs, in.ours, in.bytes), memcpy(out.theirs, out.ours, out.bytes);
    if (c.in.buffer == USED) c.in.buffer = in.ours + in.origin, twin.in.buffer = in.theirs + in.origin;
    if (c.out.buffer == USED) c.out.buffer = out.ours + out.origin, twin.out.buffer = out.theirs + out.origin;
    /* Intel MPI's can fail in place, so it gets the operands in the idle input buffer. */
    if (c.kind == Reduce_scatter && c.in.buffer == MPI_IN_PLACE)
        memcpy(in.ours, out.ours, in.bytes), twin.in.buffer = (char *)memcpy(in.theirs, out.ours, in.bytes) + in.origin;
    int is_inter;
    MPI_Comm_test_inter(c.comm, &is_inter);
    int has_forms = is_even(c.kind) && c.kind != Exscan && c.kind != Gather && c.kind != Scatter;
    if (requests && has_forms && ranks > 1 && !is_inter) make_with_request(c, in, out);
    else REQUIRE(!(draw(&own, 4) ? make(&usual, &c) : make_large(&c, ranks)));
    REQUIRE(!make(&host, &twin));
    size_t checked = defined < out.bytes ? out.origin + defined : out.bytes;
    if (memcmp(in.ours, in.theirs, in.bytes) || memcmp(out.ours, out.theirs, checked)) {
        char type[MPI_MAX_OBJECT_NAME] = "";
        if (c.out.type != MPI_DATATYPE_NULL) MPI_Type_get_name(c.out.type, type, &(int){0});
        fprintf(stderr, "%s differs: %d of %s on %d ranks, in place %d\n", kind_names[c.kind], c.out.count, type,
                ranks, c.in.buffer == MPI_IN_PLACE);
        exit(1);
    }
    free(in.ours), free(in.theirs), free(out.ours), free(out.theirs);
}

static void move(struct call c, int rank, int size, int is_inter) {
    int arrays[4][MOST_RANKS], units[MOST_RANKS][MOST_RANKS], sent[MOST_RANKS], received[MOST_RANKS];
    int kind = c.kind, uneven = kind == Gatherv || kind == Scatterv || kind == Allgatherv || kind == Alltoallv;
    int gathers = kind == Gather || kind == Gatherv, scatters = kind == Scatter || kind == Scatterv;
    int exchanges = kind == Alltoall || kind == Alltoallv, is_root = rank == c.root;
    int in_place = !draw(&common, 3) && !is_inter, most = length(8192);
    MPI_Datatype base = (MPI_Datatype[]){MPI_CHAR, MPI_INT, MPI_DOUBLE}[draw(&common, 3)];
    /* Symmetric, as an alltoall in place needs. Its diagonal serves the others. */
    for (int i = 0; i < size; i++)
        for (int j = 0; j <= i; j++) units[i][j] = units[j][i] = uneven ? draw(&common, most + 1) * !!draw(&common, 4) : most;
    for (int i = 0; i < size; i++) {
        sent[i] = exchanges ? units[rank][i] : scatters ? units[i][i] : units[rank][rank];
        received[i] = exchanges ? units[i][rank] : scatters ? units[rank][rank] : units[i][i];
    }
    c.in = (struct side){USED, 0, arrays[0], arrays[1]}, c.out = (struct side){USED, 0, arrays[2], arrays[3]};
    int many_in = scatters || exchanges, many_out = !scatters && kind != Bcast;
    struct memory in = lay_out(&c.in, base, sent, many_in ? size : 1, uneven && many_in);
    struct memory out = lay_out(&c.out, base, received, many_out ? size : 1, uneven && many_out);
    MPI_Datatype types[] = {c.in.type, c.out.type};
    if (!many_in) c.in.counts = NULL;
    if (!many_out) c.out.counts = NULL;
    if (gathers && !is_root) garble(&c.out, NULL);
    else if (scatters && !is_root) garble(&c.in, NULL);
    else if (in_place && kind != Bcast) garble(scatters ? &c.out : &c.in, MPI_IN_PLACE);
    compare(c, in, out, size, -1);
    release(types[0], base), release(types[1], base);
}

/* Composes maps x -> ax + b, which does not commute. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    for (uint32_t *l = left, *r = right, *end = l + 2 * *count; l < end; l += 2, r += 2)
        r[1] = l[0] * r[1] + l[1], r[0] *= l[0];
}

static void reduce(struct call c, int rank, int size, MPI_Op user) {
    enum { INTEGER, FLOAT, COMPLEX, TRUTH, BYTE, PAIR, FLOAT_PAIR, USER };
    const struct { MPI_Datatype type; int class; } types[] = {
        {MPI_INT, INTEGER}, {MPI_LONG, INTEGER}, {MPI_SHORT, INTEGER}, {MPI_SIGNED_CHAR, INTEGER},
        {MPI_UNSIGNED, INTEGER}, {MPI_UINT64_T, INTEGER}, {MPI_UINT8_T, INTEGER}, {MPI_LONG_LONG, INTEGER},
        {MPI_FLOAT, FLOAT}, {MPI_DOUBLE, FLOAT}, {MPI_DOUBLE, FLOAT}, {MPI_DOUBLE_PRECISION, FLOAT},
        {MPI_C_FLOAT_COMPLEX, COMPLEX}, {MPI_C_DOUBLE_COMPLEX, COMPLEX}, {MPI_C_BOOL, TRUTH}, {MPI_BYTE, BYTE},
        {MPI_2INT, PAIR}, {MPI_FLOAT_INT, FLOAT_PAIR}, {MPI_UINT64_T, USER}};
    const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_LAND, MPI_LOR, MPI_LXOR,
                          MPI_BAND, MPI_BOR, MPI_BXOR, MPI_MINLOC, MPI_MAXLOC, user};
    /* Each class's first operation, and how many it has. */
    const int allowed[][2] = {{0, 10}, {0, 4}, {0, 1}, {4, 3}, {7, 3}, {10, 2}, {10, 2}, {12, 1}};
    int pick = draw(&common, sizeof types / sizeof *types), class = types[pick].class, width;
    int counts[MOST_RANKS], starts[MOST_RANKS] = {0}, count = length(65536), total = 0;
    int in_place = !draw(&common, 3) && (c.kind != Reduce || rank == c.root);
    c.op = ops[allowed[class][0] + draw(&common, allowed[class][1])];
    MPI_Type_size(types[pick].type, &width);
    int scatters = c.kind == Reduce_scatter || c.kind == Reduce_scatter_block;
    for (int i = 0; i < size; i++) total += counts[i] = c.kind == Reduce_scatter ? draw(&common, count + 1) : count;
    size_t inputs = (size_t)(scatters ? total : count) * width, outputs = (size_t)counts[rank] * width;
    struct memory in = allocate(inputs), out = allocate(in_place ? inputs : outputs);
    char *operands = (in_place ? out : in).ours + MARGIN;
    int part = class == COMPLEX || class == PAIR || class == FLOAT_PAIR ? width / 2 : width;
    int is_signed = pick < 4 || class == FLOAT || class == COMPLEX;
    for (size_t at = 0; at < inputs && class != BYTE && class != USER; at += part) {
        int64_t value = (unsigned char)operands[at] % (class == TRUTH ? 2 : 3);
        int is_float = class == FLOAT || class == COMPLEX || (class == FLOAT_PAIR && at % width == 0);
        /* No floating-point zero, whose sign would depend on the order. */
        if (is_signed) value = value == 0 && !is_float && operands[at] & 4 ? 0 : value ? value : -1;
        if (!is_float) memcpy(operands + at, &value, part);
        else if (part == 4) *(float *)(operands + at) = value;
        else *(double *)(operands + at) = value;
    }
    c.in = (struct side){in_place ? MPI_IN_PLACE : USED};
    c.out = (struct side){c.kind == Reduce && rank != c.root ? NULL : USED, count, counts, starts, types[pick].type};
    compare(c, in, out, size, c.kind == Exscan && rank == 0 ? 0 : scatters && in_place ? outputs : (size_t)-1);
}

/* A duplicate of the world, or a part of it in any order. */
static MPI_Comm derive(void) {
    MPI_Comm comm;
    unsigned how = draw(&common, 3), colour = how == 1 ? 0 : !draw(&own, 4), key = draw(&own, 8);
    if (how == 0) MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    else MPI_Comm_split(MPI_COMM_WORLD, colour, key, &comm);
    return comm;
}

int main(int argc, char **argv) {
    MPI_Comm comms[COMMS] = {MPI_COMM_WORLD}, half, inter = MPI_COMM_NULL;
    MPI_Op user;
    int me, all;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me), MPI_Comm_size(MPI_COMM_WORLD, &all);
    alike = argc > 3 && !strcmp(argv[3], "alike"), requests = argc > 3 && !alike;
    REQUIRE(argc >= 3 && all <= MOST_RANKS);
    usual = (struct api){COLLECTIVES(AS_USUAL)}, host = (struct api){COLLECTIVES(AS_HOST)};
    if (!alike) host.Bcast = bcast, host.Allgatherv = allgatherv, host.Alltoallv = alltoallv;
    MPI_Op_create(compose, 0, &user);
    MPI_Comm_split(MPI_COMM_WORLD, me % 2, 0, &half);
    if (all % 2 == 0) MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, !(me % 2), 0, &inter);
    uint64_t seed = strtoull(argv[1], NULL, 0), outer = seed;
    own = seed * 977 + me * 0x1234567;
    for (int i = 1; i < COMMS; i++) comms[i] = MPI_COMM_NULL;
    for (int step = 0; step < atoi(argv[2]); step++) {
        /* Communicators of different sizes draw differently often, so each step starts afresh. */
        common = draw(&outer, -1u);
        int which = draw(&common, COMMS), renews = !draw(&common, 12), rank, size;
        if (which && renews && comms[which] != MPI_COMM_NULL) MPI_Comm_free(&comms[which]);
        if (comms[which] == MPI_COMM_NULL) comms[which] = derive();
        /* Every collective has its turn; and on an intercommunicator, two without a root. */
        struct call c = {.kind = step % (KINDS + 1), .comm = comms[which]};
        int is_inter = c.kind == KINDS;
        if (is_inter && inter == MPI_COMM_NULL) continue;
        if (is_inter) c.kind = draw(&common, 2) ? Allgather : Alltoall, c.comm = inter;
        MPI_Comm_rank(c.comm, &rank), MPI_Comm_size(c.comm, &size);
        c.root = draw(&common, size);
        if (c.kind == Barrier) REQUIRE(!make(&usual, &c));
        else if (c.kind == Reduce || c.kind == Allreduce || c.kind >= Reduce_scatter_block) reduce(c, rank, size, user);
        else move(c, rank, size, is_inter);
    }
    for (int i = 1; i < COMMS; i++)
        if (comms[i] != MPI_COMM_NULL) MPI_Comm_free(&comms[i]);
    if (inter != MPI_COMM_NULL) MPI_Comm_free(&inter);
    MPI_Comm_free(&half), MPI_Op_free(&user);
    MPI_Finalize();
    puts("same");
}
