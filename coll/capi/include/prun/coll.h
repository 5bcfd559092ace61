/* Teams and collectives. Link with -lprun_comm.
 *
 * All members of a team start the same collectives in the same order. A team, its requests and
 * its operations belong to the thread that made them. Functions return a status (prun/status.h)
 * unless they say otherwise. After any failure but PRUN_ERR_ARGUMENT the team is spent, and
 * prun_team_subset can make a new one. */
#ifndef PRUN_COLL_H
#define PRUN_COLL_H

#include <prun/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Teams */

typedef struct prun_team prun_team;
struct prun_worker;

/* Joins the job that started this process, or makes a job of one. A process joins once. */
int prun_team_world(prun_team **team);

/* All ranks of a worker's job (prun/transport.h). The team keeps the worker alive. */
int prun_team_of_worker(struct prun_worker *worker, prun_team **team);

/* A team made over the caller's allgather, which puts each rank's `bytes` bytes from `own` into
 * `all` in rank order, and returns 0 for success. It is used only during this call. */
int prun_team_over_allgather(int rank, int size,
                             int (*allgather)(const void *own, void *all, size_t bytes, void *context),
                             void *context, prun_team **team);

/* Teams of the members with equal `colour`, ordered by `key` and then by rank. All members call
 * this; those with a negative colour get NULL. */
int prun_team_split(prun_team *parent, int colour, int key, prun_team **team);

/* The team of these members, in this order. Only they call this. */
int prun_team_subset(prun_team *parent, const int *ranks, int count, prun_team **team);

/* These two return their number, or a negative status. */
int prun_team_rank(const prun_team *team);
int prun_team_size(const prun_team *team);

/* Not collective. Freeing the last team and request leaves the job; do that before exiting. */
void prun_team_free(prun_team *team);

/* Datatypes and operations */

typedef int prun_datatype;
enum {
    PRUN_INT8 = 1, PRUN_INT16, PRUN_INT32, PRUN_INT64,
    PRUN_UINT8, PRUN_UINT16, PRUN_UINT32, PRUN_UINT64,
    PRUN_FLOAT16, PRUN_BFLOAT16, PRUN_FLOAT32, PRUN_FLOAT64,
    PRUN_COMPLEX_FLOAT32, PRUN_COMPLEX_FLOAT64,
    /* struct { TYPE value; int32_t index; }, for PRUN_MINLOC and PRUN_MAXLOC */
    PRUN_INDEXED_INT32, PRUN_INDEXED_INT64, PRUN_INDEXED_FLOAT32, PRUN_INDEXED_FLOAT64
};
/* Elements of so many bytes, which only an operation of your own can reduce. */
#define PRUN_BYTES(size) (-(prun_datatype)(size))

/* Averages, and sums and products of the 16-bit floats, accumulate in a wider type and are rounded
 * once. Integer averages round towards zero; integer sums and products wrap. */
typedef struct prun_op prun_op;
#define PRUN_SUM ((const prun_op *)1)
#define PRUN_PRODUCT ((const prun_op *)2)
#define PRUN_MIN ((const prun_op *)3)
#define PRUN_MAX ((const prun_op *)4)
#define PRUN_AVERAGE ((const prun_op *)5)
#define PRUN_LOGICAL_AND ((const prun_op *)6)
#define PRUN_LOGICAL_OR ((const prun_op *)7)
#define PRUN_LOGICAL_XOR ((const prun_op *)8)
#define PRUN_BIT_AND ((const prun_op *)9)
#define PRUN_BIT_OR ((const prun_op *)10)
#define PRUN_BIT_XOR ((const prun_op *)11)
#define PRUN_MINLOC ((const prun_op *)12)
#define PRUN_MAXLOC ((const prun_op *)13)

/* An associative operation on elements of `element_size` bytes: to[i] = left[i] op right[i].
 * `to` may be `left` or `right`. Unless it commutes, lower ranks stay on the left. The pointers
 * are to host memory, aligned as the caller's buffers are, up to 16 bytes. */
int prun_op_create(void (*combine)(void *to, const void *left, const void *right, size_t count, void *context),
                   void *context, size_t element_size, int commutes, prun_op **op);

/* Requests that were made with it keep working. */
void prun_op_free(prun_op *op);

/* Collectives
 *
 * With `request` NULL a call blocks until its end. Otherwise it only makes a request, which can
 * be posted any number of times; counts and offsets are copied, but buffers must stay.
 *
 * `count` is the elements of the vector, or of one rank's block. `counts` and `offsets` have an
 * entry for each rank, in elements; with `offsets` NULL the blocks lie back to back. What matters
 * only at the root is ignored elsewhere. Buffers may be CUDA device memory.
 *
 * With `input` PRUN_IN_PLACE, `output` is the only buffer. If it holds a block for every rank,
 * this rank's own data is its block there. An alltoall is in place on all ranks or on none. */
#define PRUN_IN_PLACE ((const void *)-1)

typedef struct prun_coll_request prun_coll_request;

int prun_barrier(prun_team *team, prun_coll_request **request);
int prun_bcast(prun_team *team, const void *input, void *output, size_t count, prun_datatype type,
               int root, prun_coll_request **request);
int prun_reduce(prun_team *team, const void *input, void *output, size_t count, prun_datatype type,
                const prun_op *op, int root, prun_coll_request **request);
int prun_allreduce(prun_team *team, const void *input, void *output, size_t count,
                   prun_datatype type, const prun_op *op, prun_coll_request **request);
int prun_gather(prun_team *team, const void *input, void *output, size_t count, prun_datatype type,
                int root, prun_coll_request **request);
int prun_gatherv(prun_team *team, const void *input, size_t count, void *output, const size_t *counts,
                 const size_t *offsets, prun_datatype type, int root, prun_coll_request **request);
int prun_scatter(prun_team *team, const void *input, void *output, size_t count, prun_datatype type,
                 int root, prun_coll_request **request);
int prun_scatterv(prun_team *team, const void *input, const size_t *counts, const size_t *offsets,
                  void *output, size_t count, prun_datatype type, int root, prun_coll_request **request);
int prun_allgather(prun_team *team, const void *input, void *output, size_t count,
                   prun_datatype type, prun_coll_request **request);
int prun_allgatherv(prun_team *team, const void *input, void *output, const size_t *counts,
                    const size_t *offsets, prun_datatype type, prun_coll_request **request);
int prun_alltoall(prun_team *team, const void *input, void *output, size_t count,
                  prun_datatype type, prun_coll_request **request);
/* In place, the output's counts and offsets serve for both. */
int prun_alltoallv(prun_team *team, const void *input, const size_t *input_counts,
                   const size_t *input_offsets, void *output, const size_t *output_counts,
                   const size_t *output_offsets, prun_datatype type, prun_coll_request **request);
int prun_reduce_scatter(prun_team *team, const void *input, void *output, size_t count,
                        prun_datatype type, const prun_op *op, prun_coll_request **request);
int prun_reduce_scatterv(prun_team *team, const void *input, const size_t *counts, const size_t *offsets,
                         void *output, prun_datatype type, const prun_op *op, prun_coll_request **request);
int prun_scan(prun_team *team, const void *input, void *output, size_t count, prun_datatype type,
              const prun_op *op, prun_coll_request **request);
/* Rank 0's output stays as it is. */
int prun_exscan(prun_team *team, const void *input, void *output, size_t count, prun_datatype type,
                const prun_op *op, prun_coll_request **request);

/* Starts a request. Leave its buffers alone until test or wait has seen it end. It advances
 * while this thread tests or waits for any collective, on any team. */
int prun_coll_post(prun_coll_request *request);
/* Makes progress, and sets *done to whether the collective has ended. */
int prun_coll_test(prun_coll_request *request, int *done);
int prun_coll_wait(prun_coll_request *request);
/* Waits first, if the request is in flight. */
void prun_coll_free(prun_coll_request *request);

#ifdef __cplusplus
}
#endif
#endif
