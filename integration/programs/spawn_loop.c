/* spawn_loop N PROGRAM [ARG]...: the least that a launcher can do, as a floor for benchmarks. */
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>

extern char **environ;

int main(int argc, char **argv)
{
    pid_t pid;
    int status, failed = 0;

    if (argc < 3)
        return 2;
    for (int left = atoi(argv[1]); left > 0; left--)
        if (posix_spawnp(&pid, argv[2], NULL, NULL, argv + 2, environ) != 0)
            return 127;
    while (wait(&status) > 0)
        failed |= status != 0;
    return failed;
}
