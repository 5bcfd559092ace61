/* For programs that compare the preloaded layer with the MPI beneath it. */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition, __LINE__))

static void give_up(const char *what, int line) {
    fprintf(stderr, "line %d: not so: %s\n", line, what);
    exit(1);
}

/* A function of the MPI library itself, which nothing preloaded can stand in for. */
static inline void *host_function(const char *name) {
    Dl_info library;
    REQUIRE(dladdr(dlsym(RTLD_NEXT, "PMPI_Comm_rank"), &library));
    void *function = dlsym(dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    REQUIRE(function);
    return function;
}

#define COLLECTIVES(X)                                                                              \
    X(Barrier) X(Bcast) X(Reduce) X(Allreduce) X(Gather) X(Gatherv) X(Scatter) X(Scatterv)          \
    X(Allgather) X(Allgatherv) X(Alltoall) X(Alltoallv) X(Reduce_scatter_block) X(Reduce_scatter)   \
    X(Scan) X(Exscan)
#define AS_KIND(name) name,
#define AS_NAME(name) #name,
#define AS_FIELD(name) __typeof__(MPI_##name) *name;
#define AS_USUAL(name) MPI_##name,
#define AS_HOST(name) host_function("PMPI_" #name),

enum { COLLECTIVES(AS_KIND) KINDS };
static const char *const kind_names[] = {COLLECTIVES(AS_NAME)};

/* The blocking collectives: {COLLECTIVES(AS_USUAL)} as a program finds them, or the host's own. */
struct api { COLLECTIVES(AS_FIELD) };

/* The arguments of any of them. Where there is one count and type, they are the receiving side's. */
struct side {
    void *buffer;
    int count, *counts, *starts;
    MPI_Datatype type;
};
struct call {
    int kind, root;
    struct side in, out;
    MPI_Op op;
    MPI_Comm comm;
};

static inline int make(const struct api *api, const struct call *c) {
#define EVEN(side) c->side.buffer, c->side.count, c->side.type
#define UNEVEN(side) c->side.buffer, c->side.counts, c->side.starts, c->side.type
    switch (c->kind) {
    case Barrier: return api->Barrier(c->comm);
    case Bcast: return api->Bcast(EVEN(out), c->root, c->comm);
    case Reduce: return api->Reduce(c->in.buffer, EVEN(out), c->op, c->root, c->comm);
    case Allreduce: return api->Allreduce(c->in.buffer, EVEN(out), c->op, c->comm);
    case Gather: return api->Gather(EVEN(in), EVEN(out), c->root, c->comm);
    case Gatherv: return api->Gatherv(EVEN(in), UNEVEN(out), c->root, c->comm);
    case Scatter: return api->Scatter(EVEN(in), EVEN(out), c->root, c->comm);
    case Scatterv: return api->Scatterv(UNEVEN(in), EVEN(out), c->root, c->comm);
    case Allgather: return api->Allgather(EVEN(in), EVEN(out), c->comm);
    case Allgatherv: return api->Allgatherv(EVEN(in), UNEVEN(out), c->comm);
    case Alltoall: return api->Alltoall(EVEN(in), EVEN(out), c->comm);
    case Alltoallv: return api->Alltoallv(UNEVEN(in), UNEVEN(out), c->comm);
    case Reduce_scatter_block: return api->Reduce_scatter_block(c->in.buffer, EVEN(out), c->op, c->comm);
    case Reduce_scatter:
        return api->Reduce_scatter(c->in.buffer, c->out.buffer, c->out.counts, c->out.type, c->op, c->comm);
    case Scan: return api->Scan(c->in.buffer, EVEN(out), c->op, c->comm);
    default: return api->Exscan(c->in.buffer, EVEN(out), c->op, c->comm);
    }
}

/* Open MPI 5 has the persistent collectives of MPI 4, though it claims only MPI 3. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_PERSISTENT 1
#else
#define HAS_PERSISTENT 0
#endif

enum { BLOCKING, NON_BLOCKING, PERSISTENT, FORMS };

/* A form's name without its prefix, such as "Bcast", "Ibcast" or "Bcast_init", until the next call. */
static inline const char *form_name(int kind, int form) {
    static char name[32];
    snprintf(name, sizeof name, form == NON_BLOCKING ? "I%s" : form == PERSISTENT ? "%s_init" : "%s", kind_names[kind]);
    if (form == NON_BLOCKING) name[1] = tolower(name[1]);
    return name;
}

/* Whether `make_request` knows the collective: those without a count for each rank. */
static inline int is_even(int kind) {
    return kind != Gatherv && kind != Scatterv && kind != Allgatherv && kind != Alltoallv && kind != Reduce_scatter;
}

/* Calls the function of a form that gives a request. Each argument travels in one word, so this serves
 * both spellings of counts; and a non-blocking call, which has no info, ignores the last. */
static inline int make_request(int (*function)(), int form, const struct call *c, MPI_Request *request) {
#define WIDE(side) c->side.buffer, (MPI_Count)c->side.count, c->side.type
#define REST c->comm, form == PERSISTENT ? (uintptr_t)MPI_INFO_NULL : (uintptr_t)request, request
    switch (c->kind) {
    case Barrier: return function(REST);
    case Bcast: return function(WIDE(out), c->root, REST);
    case Reduce: return function(c->in.buffer, WIDE(out), c->op, c->root, REST);
    case Gather: case Scatter: return function(WIDE(in), WIDE(out), c->root, REST);
    case Allgather: case Alltoall: return function(WIDE(in), WIDE(out), REST);
    default: return function(c->in.buffer, WIDE(out), c->op, REST);
    }
}

/* A form's function as the program finds it, with "_c" for large counts; null if there is none. */
static inline void *usual_function(int kind, int form, const char *suffix) {
    char name[48];
    snprintf(name, sizeof name, "MPI_%s%s", form_name(kind, form), suffix);
    return dlsym(RTLD_DEFAULT, name);
}
