/* Joins a fence, prints "ready" and waits to be ended. */
#include <pmix.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    pmix_proc_t me;

    if (PMIx_Init(&me, NULL, 0) != PMIX_SUCCESS || PMIx_Fence(NULL, 0, NULL, 0) != PMIX_SUCCESS)
        return 1;
    puts("ready");
    fflush(stdout);
    for (;;)
        pause();
}
