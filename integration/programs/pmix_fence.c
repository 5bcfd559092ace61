/* Prints "entered" once it has joined a fence, and "left" when the fence is complete. */
#include <pmix.h>
#include <semaphore.h>
#include <stdio.h>

static sem_t complete;
static pmix_status_t result;

static void on_complete(pmix_status_t status, void *unused)
{
    result = status;
    sem_post(&complete);
}

int main(void)
{
    pmix_proc_t me;

    setlinebuf(stdout);
    sem_init(&complete, 0, 0);
    if (PMIx_Init(&me, NULL, 0) != PMIX_SUCCESS
        || PMIx_Fence_nb(NULL, 0, NULL, 0, on_complete, NULL) != PMIX_SUCCESS)
        return 1;
    puts("entered");
    while (sem_wait(&complete) != 0)
        continue;
    if (result != PMIX_SUCCESS)
        return 1;
    puts("left");
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
