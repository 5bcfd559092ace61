/* Each rank puts a value, joins a fence that collects data, and checks every rank's value.
 * Rank 0 then prints "exchanged among 4". */
#include <pmix.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pmix_proc_t me;

static void check(pmix_status_t status, const char *step)
{
    if (status != PMIX_SUCCESS) {
        fprintf(stderr, "rank %u: %s: %s\n", me.rank, step, PMIx_Error_string(status));
        exit(1);
    }
}

/* As long as a typical network address. */
static void address_of(pmix_rank_t rank, char text[65])
{
    snprintf(text, 65, "%064u", rank * 2654435761u);
}

int main(void)
{
    char address[65];
    pmix_value_t *got, mine = {.type = PMIX_STRING, .data.string = address};
    pmix_info_t collect = {.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = true}};

    check(PMIx_Init(&me, NULL, 0), "init");
    pmix_proc_t job = me, peer = me;
    job.rank = PMIX_RANK_WILDCARD;
    check(PMIx_Get(&job, PMIX_JOB_SIZE, NULL, 0, &got), "get the size");
    uint32_t size = got->data.uint32;

    address_of(me.rank, address);
    check(PMIx_Put(PMIX_GLOBAL, "address", &mine), "put");
    check(PMIx_Commit(), "commit");
    check(PMIx_Fence(&job, 1, &collect, 1), "fence");

    for (peer.rank = 0; peer.rank < size; peer.rank++) {
        check(PMIx_Get(&peer, "address", NULL, 0, &got), "get");
        address_of(peer.rank, address);
        if (got->type != PMIX_STRING || strcmp(got->data.string, address) != 0) {
            fprintf(stderr, "rank %u: wrong value for rank %u\n", me.rank, peer.rank);
            return 1;
        }
    }
    check(PMIx_Fence(&job, 1, NULL, 0), "last fence");
    if (me.rank == 0)
        printf("exchanged among %u\n", size);
    check(PMIx_Finalize(NULL, 0), "finalize");
    return 0;
}
