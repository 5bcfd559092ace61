/* Sorts random numbers across all ranks, with no MPI. From the project's root:
 *
 *     cc examples/sample_sort.c -o sample_sort -Icoll/capi/include \
 *         -Ltarget/release -Wl,-rpath,$PWD/target/release -lprun_comm
 *     prun -n 4 ./sample_sort
 */
#include <prun/coll.h>
#include <stdio.h>
#include <stdlib.h>

enum { KEYS = 100000 }; /* on each rank */

static void check(int status) {
    if (status == 0) return;
    fprintf(stderr, "sample_sort: %s\n", prun_last_error());
    exit(1);
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) {
        perror("sample_sort");
        exit(1);
    }
    return memory;
}

static int ascending(const void *a, const void *b) {
    uint32_t left = *(const uint32_t *)a, right = *(const uint32_t *)b;
    return (left > right) - (left < right);
}

int main(void) {
    prun_team *team;
    check(prun_team_world(&team));
    size_t rank = prun_team_rank(team), size = prun_team_size(team);

    uint32_t *keys = allocate(KEYS, sizeof *keys);
    uint64_t before = 0;
    srandom(rank + 1);
    for (size_t i = 0; i < KEYS; i++) before += keys[i] = random();

    /* The checksum is summed over the ranks while they sort. */
    prun_coll_request *checksum;
    check(prun_allreduce(team, PRUN_IN_PLACE, &before, 1, PRUN_UINT64, PRUN_SUM, &checksum));
    check(prun_coll_post(checksum));
    qsort(keys, KEYS, sizeof *keys, ascending);

    /* Everyone's samples give the bounds between the ranks' shares. */
    uint32_t *samples = allocate(size * size, sizeof *samples);
    for (size_t i = 0; i < size; i++) samples[rank * size + i] = keys[i * KEYS / size];
    check(prun_allgather(team, PRUN_IN_PLACE, samples, size, PRUN_UINT32, NULL));
    qsort(samples, size * size, sizeof *samples, ascending);

    size_t *sent = allocate(size, sizeof *sent), *received = allocate(size, sizeof *received);
    for (size_t i = 0, owner = 0; i < KEYS; i++) {
        while (owner + 1 < size && keys[i] >= samples[(owner + 1) * size]) owner++;
        sent[owner]++;
    }
    check(prun_alltoall(team, sent, received, 1, PRUN_BYTES(sizeof *sent), NULL));

    size_t count = 0;
    for (size_t i = 0; i < size; i++) count += received[i];
    uint32_t *share = allocate(count, sizeof *share);
    check(prun_alltoallv(team, keys, sent, NULL, share, received, NULL, PRUN_UINT32, NULL));
    qsort(share, count, sizeof *share, ascending);

    /* No key may be lost, and none of an earlier rank may exceed our least. */
    uint32_t greatest = count ? share[count - 1] : 0, earlier = 0;
    check(prun_exscan(team, &greatest, &earlier, 1, PRUN_UINT32, PRUN_MAX, NULL));
    uint64_t after[2] = {0, count && earlier > share[0]};
    for (size_t i = 0; i < count; i++) after[0] += share[i];
    check(prun_allreduce(team, PRUN_IN_PLACE, after, 2, PRUN_UINT64, PRUN_SUM, NULL));
    check(prun_coll_wait(checksum));

    int sorted = after[0] == before && after[1] == 0;
    if (rank == 0) printf("%zu keys are %s\n", size * KEYS, sorted ? "in order" : "NOT in order");

    free(keys), free(samples), free(sent), free(received), free(share);
    prun_coll_free(checksum);
    prun_team_free(team);
    return !sorted;
}
