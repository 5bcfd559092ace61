/* pmix_latecomer FILE: each rank commits a value, and all but rank 0 end at once, with no fence.
 * Rank 0 waits until FILE exists, and then prints the others' values. */
#include <pmix.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    pmix_proc_t me, peer;
    pmix_value_t *got, mine = {.type = PMIX_UINT32};

    if (argc != 2 || PMIx_Init(&me, NULL, 0) != PMIX_SUCCESS)
        return 1;
    mine.data.uint32 = 1000 + me.rank;
    if (PMIx_Put(PMIX_GLOBAL, "value", &mine) != PMIX_SUCCESS || PMIx_Commit() != PMIX_SUCCESS)
        return 1;
    printf("rank %u committed\n", me.rank);
    fflush(stdout);

    peer = me;
    peer.rank = PMIX_RANK_WILDCARD;
    if (me.rank == 0 && PMIx_Get(&peer, PMIX_JOB_SIZE, NULL, 0, &got) == PMIX_SUCCESS) {
        uint32_t size = got->data.uint32;

        while (access(argv[1], F_OK) != 0)
            usleep(10000);
        for (peer.rank = 1; peer.rank < size; peer.rank++)
            if (PMIx_Get(&peer, "value", NULL, 0, &got) == PMIX_SUCCESS)
                printf("rank %u left %u\n", peer.rank, got->data.uint32);
    }
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
