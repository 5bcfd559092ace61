/* A client of Slurm's libpmi2. Each rank checks its neighbour's value, and prints the process
 * mapping and the first rank of its node, which that rank left as a node attribute.
 * With an argument, rank 0 finalises and exits at once. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(int failed, const char *step)
{
    if (failed) {
        fprintf(stderr, "%s failed\n", step);
        exit(1);
    }
}

int main(int argc, char **argv)
{
    int spawned, size, rank, app, found, length;
    char job[256], key[PMI2_MAX_KEYLEN], expected[64], value[PMI2_MAX_VALLEN], mapping[PMI2_MAX_VALLEN];

    check(PMI2_Init(&spawned, &size, &rank, &app), "init");
    if (argc > 1 && rank == 0)
        return PMI2_Finalize();
    check(PMI2_Job_GetId(job, sizeof job), "get the job's id");
    check(PMI2_Info_GetJobAttr("PMI_process_mapping", mapping, sizeof mapping, &found) || !found, "get the mapping");

    sprintf(key, "key-%d", rank);
    sprintf(value, "a=b; of %d", rank);
    check(PMI2_KVS_Put(key, value), "put");
    check(PMI2_KVS_Fence(), "fence");
    sprintf(key, "key-%d", (rank + 1) % size);
    sprintf(expected, "a=b; of %d", (rank + 1) % size);
    check(PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length) || strcmp(value, expected), "get");

    if (!strcmp(getenv("MPI_LOCALRANKID"), "0")) {
        sprintf(value, "%d", rank);
        check(PMI2_Info_PutNodeAttr("leader", value), "put a node attribute");
    }
    check(PMI2_Info_GetNodeAttr("leader", value, sizeof value, &found, 1) || !found, "get a node attribute");
    printf("rank %d of %d, led by %s, in %s\n", rank, size, value, mapping);
    check(PMI2_Finalize(), "finalize");
    return 0;
}
