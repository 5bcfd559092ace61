/* OpenSHMEM: each PE writes its number into the next one's memory. */
#include <shmem.h>
#include <stdio.h>

int main(void)
{
    shmem_init();
    int me = shmem_my_pe(), count = shmem_n_pes();
    int *received = shmem_malloc(sizeof *received);

    shmem_int_p(received, me, (me + 1) % count);
    shmem_barrier_all();
    printf("PE %d of %d got %d\n", me, count, *received);
    shmem_finalize();
    return 0;
}
