/* Shared by the programs that test the collectives. */
#include <prun/coll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static prun_team *team;
static int rank, size;

#define FAIL(...) (fprintf(stderr, "rank %d, line %d: ", rank, __LINE__), fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
#define OK(call) ((call) == 0 ? (void)0 : FAIL("%s", prun_last_error()))
#define EXPECT(condition) ((condition) ? (void)0 : FAIL("%s", #condition))

static inline void use(prun_team *next) {
    team = next;
    rank = prun_team_rank(team);
    size = prun_team_size(team);
}

static inline void join(void) {
    prun_team *world;
    OK(prun_team_world(&world));
    use(world);
}

static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u + 1;
    return (x ^ x >> 29) * 0xbf58476d1ce4e5b9u;
}
