/* Calls every function of prun/transport.h, on any number of ranks. */
#include <poll.h>
#include <prun/transport.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, prun_last_error()), exit(1)))
#define OK(call) CHECK((call) == 0)

static prun_worker *worker;
static int rank, size, left, right;

static int gather(const void *own, void *all, size_t length, void *through) {
    return prun_worker_allgather(through, own, all, length);
}

static void barrier(void) {
    char all[256];
    OK(gather("", all, 1, worker));
}

static void tagged(void) {
    prun_pattern exact = {left, 3, 7, PRUN_WHOLE_TAG}, any = {PRUN_ANY_SOURCE, 3, 0, 0};
    prun_operation send, receive;
    prun_message message;
    char text[8] = "";
    OK(prun_isend(worker, right, 3, 7, "too long to fit", 15, &send));
    OK(prun_probe(worker, &any, &message));
    CHECK(message.source == left && message.context == 3 && message.tag == 7 && message.length == 15);
    CHECK(prun_try_probe(worker, &exact, NULL) == 1);
    CHECK(prun_recv(worker, &exact, text, 3, &message) == PRUN_ERR_TRUNCATED && !strcmp(text, "too"));
    OK(prun_operation_wait(worker, &send, NULL));
    OK(prun_operation_wait(worker, &send, NULL));

    OK(prun_irecv(worker, &any, text, sizeof text, &receive));
    OK(prun_operation_cancel(worker, &receive));
    CHECK(prun_operation_test(worker, &receive, NULL) == PRUN_ERR_CANCELLED);
    barrier();

    struct iovec from[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}}, into[] = {{text + 4, 1}, {text, 4}};
    OK(prun_irecvv(worker, &exact, into, 2, &receive));
    OK(prun_isendv(worker, right, 3, 7, from, 3, &send));
    struct pollfd bell = {prun_worker_descriptor(worker), POLLIN, 0};
    int state;
    while (!(state = prun_operation_test(worker, &receive, &message)))
        CHECK(!prun_worker_arm(worker) || poll(&bell, 1, 30000) == 1);
    CHECK(state == 1 && message.length == 5 && !strcmp(text, "bcdea"));
    OK(prun_operation_wait(worker, &send, NULL));

    CHECK(prun_send(worker, size, 0, 0, NULL, 0) == PRUN_ERR_ARGUMENT && strstr(prun_last_error(), "no rank"));
    CHECK(prun_send(worker, 0, 0, 0, NULL, 1) == PRUN_ERR_ARGUMENT);
    CHECK(prun_recv(NULL, &any, text, 1, NULL) == PRUN_ERR_ARGUMENT);
}

static void note(void *heard, int source, const void *data, size_t length) {
    CHECK(length == 2 && !memcmp(data, "hi", 2));
    *(int *)heard = source;
}

static void active(void) {
    static int heard = -1;
    OK(prun_on_active(worker, 9, note, &heard));
    OK(prun_send_active(worker, right, 9, "hi", 2));
    while (heard < 0) CHECK(prun_worker_progress(worker) >= 0);
    CHECK(heard == left);
}

/* `own` is the 24 zeroed bytes of this rank that lie at `offset` for its left neighbour. */
static void reach(const prun_remote *remote, size_t offset, const uint64_t *own) {
    uint64_t value = 100 + rank, old;
    uint32_t small;
    prun_operation operation;
    OK(prun_put(remote, offset, &value, 8, NULL));
    OK(prun_fence(worker));
    OK(prun_add64(remote, offset + 8, 5, NULL));
    OK(prun_flush(worker));
    CHECK(!prun_swap64(remote, offset + 8, 6, &old) && old == 5);
    CHECK(!prun_compare_swap64(remote, offset + 8, 6, 7, &old) && old == 6);
    CHECK(!prun_add32(remote, offset + 16, 2, &small) && small == 0);
    CHECK(!prun_swap32(remote, offset + 16, 3, &small) && small == 2);
    CHECK(!prun_compare_swap32(remote, offset + 16, 9, 4, &small) && small == 3);
    OK(prun_get(remote, offset, &old, 8, &operation));
    CHECK(!prun_operation_wait(worker, &operation, NULL) && old == value);
    CHECK(prun_put(remote, 1 << 20, &value, 8, NULL) == PRUN_ERR_REFUSED);
    barrier();
    CHECK(own[0] == 100u + left && own[1] == 7);
}

static void one_sided(void) {
    static uint64_t words[3];
    prun_region *regions[2];
    OK(prun_region_register(worker, words, sizeof words, &regions[0]));
    OK(prun_region_allocate(worker, sizeof words, &regions[1]));
    for (int i = 0; i < 2; i++) {
        prun_key key, keys[256];
        prun_remote *remote;
        OK(prun_region_key(regions[i], &key));
        OK(gather(&key, keys, sizeof key, worker));
        OK(prun_remote_open(worker, &keys[right], &remote));
        reach(remote, 0, prun_region_base(regions[i]));
        prun_remote_free(remote);
        prun_region_free(regions[i]);
    }

    prun_heap *heap;
    const prun_remote *remote;
    size_t first, second;
    OK(prun_heap_create(worker, 0, &heap));
    OK(prun_heap_alloc(heap, 100, 8, &first));
    OK(prun_heap_alloc(heap, sizeof words, 8, &second));
    OK(prun_heap_release(heap, first));
    CHECK(prun_heap_alloc(heap, 1 << 20, 8, &first) == PRUN_ERR_ARGUMENT);
    OK(prun_heap_on(heap, right, &remote));
    reach(remote, second, (uint64_t *)((char *)prun_heap_base(heap) + second));
    prun_heap_free(heap);
}

int main(void) {
    prun_worker *first, *second;
    OK(prun_worker_join(&first));
    rank = prun_worker_rank(first), size = prun_worker_size(first);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
    OK(prun_worker_sibling(first, &second));
    OK(prun_worker_join_with(rank, size, gather, second, &worker));
    prun_worker_free(first);
    prun_worker_free(second);
    OK(prun_worker_connect_all(worker));
    tagged();
    active();
    one_sided();
    printf("rank %d on node %d\n", rank, prun_worker_node_of(worker, rank));
    prun_worker_free(worker);
}
