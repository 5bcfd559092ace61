/* Preloaded, it moves the time of day by $SKEW seconds: the nodes of a test cluster share a kernel. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time);
    if (status == 0 && clock == CLOCK_REALTIME && getenv("SKEW")) time->tv_sec += atol(getenv("SKEW"));
    return status;
}
