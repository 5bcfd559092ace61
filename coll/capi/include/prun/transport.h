/* Tagged messages, active messages and one-sided access between the ranks of a job.
 *
 * Functions that return int give 0 or a negative PRUN_ERR_ code, unless they say otherwise. A
 * worker, and all that is made from it, belongs to one thread at a time. A buffer may be NULL if
 * its length is 0. */
#ifndef PRUN_TRANSPORT_H
#define PRUN_TRANSPORT_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Workers ---- */

typedef struct prun_worker prun_worker;

/* Joins the job that this process was started in; without a launcher, makes a job of one. */
int prun_worker_join(prun_worker **worker);

/* Joins through the caller's allgather, which must put each rank's `length` bytes of `own` into
 * `all` in rank order, and return 0. */
int prun_worker_join_with(int rank, int size,
                          int (*allgather)(const void *own, void *all, size_t length, void *context),
                          void *context, prun_worker **worker);

/* Makes another worker of the job, for another thread. All ranks must call it. */
int prun_worker_sibling(prun_worker *worker, prun_worker **sibling);

/* Leaves the job, once all that was made from the worker has been freed too. A rank that exits
 * without it counts as dead. */
void prun_worker_free(prun_worker *worker);

/* These return the number, or a negative code. Ranks of one node share memory. */
int prun_worker_rank(const prun_worker *worker);
int prun_worker_size(const prun_worker *worker);
int prun_worker_node_of(const prun_worker *worker, int rank);

/* Makes all connections now, and not on first use. The other ranks must be making progress. */
int prun_worker_connect_all(prun_worker *worker);

/* Gathers `length` bytes from each rank into `all`; for set-up, such as exchanging keys. */
int prun_worker_allgather(prun_worker *worker, const void *own, void *all, size_t length);

/* Moves data and runs handlers, without waiting. Returns 1 if anything happened, else 0. */
int prun_worker_progress(prun_worker *worker);

/* Returns a descriptor for poll. After prun_worker_arm has returned 1, it becomes readable when the
 * worker needs progress. If that returns 0, something has just happened: look, and arm again. */
int prun_worker_descriptor(prun_worker *worker);
int prun_worker_arm(prun_worker *worker);

/* ---- Tagged messages ---- */

#define PRUN_ANY_SOURCE (-1)
#define PRUN_WHOLE_TAG UINT64_MAX

/* A receive takes the oldest message in its context whose tag equals its own in the bits of
 * `mask`. Contexts from 0xffff0000 on belong to this library. */
typedef struct prun_pattern {
    int source; /* or PRUN_ANY_SOURCE */
    uint32_t context;
    uint64_t tag;
    uint64_t mask;
} prun_pattern;

typedef struct prun_message {
    int source;
    uint32_t context;
    uint64_t tag;
    size_t length; /* as sent, also after PRUN_ERR_TRUNCATED */
} prun_message;

/* Returns when `data` may be used again, which may not be before the message is received. */
int prun_send(prun_worker *worker, int to, uint32_t context, uint64_t tag, const void *data, size_t length);

/* Here and below, `message` may be NULL. */
int prun_recv(prun_worker *worker, const prun_pattern *pattern, void *buffer, size_t capacity, prun_message *message);

/* Describes the message that a receive would get. The first waits for one; the second returns 1 if
 * there is one, else 0. */
int prun_probe(prun_worker *worker, const prun_pattern *pattern, prun_message *message);
int prun_try_probe(prun_worker *worker, const prun_pattern *pattern, prun_message *message);

/* An operation in flight. It lives in the caller's memory and may be moved, but not copied. Its
 * buffer is in use until prun_operation_wait, or a prun_operation_test that does not return 0; one
 * of those must end it, before the worker is freed. All zeros is an operation that has ended. */
typedef struct prun_operation {
    uint64_t opaque[8];
} prun_operation;

int prun_isend(prun_worker *worker, int to, uint32_t context, uint64_t tag, const void *data, size_t length,
               prun_operation *operation);
int prun_irecv(prun_worker *worker, const prun_pattern *pattern, void *buffer, size_t capacity,
               prun_operation *operation);

/* One message from, or into, several buffers. The list itself is copied. */
int prun_isendv(prun_worker *worker, int to, uint32_t context, uint64_t tag, const struct iovec *parts, size_t count,
                prun_operation *operation);
int prun_irecvv(prun_worker *worker, const prun_pattern *pattern, const struct iovec *parts, size_t count,
                prun_operation *operation);

int prun_operation_wait(prun_worker *worker, prun_operation *operation, prun_message *message);

/* Makes progress. Returns 0 while the operation goes on, then 1 or a negative code. */
int prun_operation_test(prun_worker *worker, prun_operation *operation, prun_message *message);

/* The operation then ends with PRUN_ERR_CANCELLED, or as usual if it has gone too far. */
int prun_operation_cancel(prun_worker *worker, prun_operation *operation);

/* ---- Active messages ---- */

/* Runs inside prun_worker_progress or a call that waits; `data` lasts until it returns. It may send
 * active messages, which then never waits, but should not wait for a peer. */
typedef void prun_handler(void *context, int source, const void *data, size_t length);

int prun_on_active(prun_worker *worker, uint16_t id, prun_handler *handler, void *context);
int prun_send_active(prun_worker *worker, int to, uint16_t id, const void *data, size_t length);

/* ---- One-sided access ---- */

typedef struct prun_region prun_region; /* memory of this rank that peers may reach */
typedef struct prun_remote prun_remote; /* a peer's region */

typedef struct prun_key {
    unsigned char bytes[64];
} prun_key;

/* Zeroed memory that the ranks of this node map directly. */
int prun_region_allocate(prun_worker *worker, size_t length, prun_region **region);

/* The caller's memory. This rank serves accesses to it when it makes progress. */
int prun_region_register(prun_worker *worker, void *memory, size_t length, prun_region **region);

void *prun_region_base(const prun_region *region);
int prun_region_key(const prun_region *region, prun_key *key);
void prun_region_free(prun_region *region);

int prun_remote_open(prun_worker *worker, const prun_key *key, prun_remote **remote);
void prun_remote_free(prun_remote *remote);

/* Offsets are in bytes. With an `operation` these only begin; with NULL they wait. A put has ended
 * when `data` may be used again, and has taken effect after prun_flush. */
int prun_put(const prun_remote *remote, size_t offset, const void *data, size_t length, prun_operation *operation);
int prun_get(const prun_remote *remote, size_t offset, void *buffer, size_t length, prun_operation *operation);

/* Atomic operations on aligned words. `old` may be NULL; an addition then does not wait. */
int prun_add32(const prun_remote *remote, size_t offset, uint32_t value, uint32_t *old);
int prun_add64(const prun_remote *remote, size_t offset, uint64_t value, uint64_t *old);
int prun_swap32(const prun_remote *remote, size_t offset, uint32_t value, uint32_t *old);
int prun_swap64(const prun_remote *remote, size_t offset, uint64_t value, uint64_t *old);
int prun_compare_swap32(const prun_remote *remote, size_t offset, uint32_t expected, uint32_t value, uint32_t *old);
int prun_compare_swap64(const prun_remote *remote, size_t offset, uint64_t expected, uint64_t value, uint64_t *old);

/* Makes each peer see earlier puts and additions before later ones. */
int prun_fence(prun_worker *worker);

/* Waits until they have taken effect. Fails if one was refused. */
int prun_flush(prun_worker *worker);

/* ---- The symmetric heap ---- */

/* A region on every rank, in which a block has the same offset everywhere as long as all ranks
 * allocate and free in the same order. */
typedef struct prun_heap prun_heap;

/* All ranks must call it, with the same size; 0 means SHMEM_SYMMETRIC_SIZE. */
int prun_heap_create(prun_worker *worker, size_t size, prun_heap **heap);
void prun_heap_free(prun_heap *heap);

/* `alignment` is a power of two up to 4096. Neither call communicates. */
int prun_heap_alloc(prun_heap *heap, size_t length, size_t alignment, size_t *offset);
int prun_heap_release(prun_heap *heap, size_t offset);

/* The first byte of this rank's heap. */
void *prun_heap_base(const prun_heap *heap);

/* The heap of `rank`. It lasts as long as `heap`, and is not for prun_remote_free. */
int prun_heap_on(prun_heap *heap, int rank, const prun_remote **remote);

#ifdef __cplusplus
}
#endif
#endif
