/* What the plain PMIx clients share. Each has a `pmix_proc_t me`. */
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                            \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "rank %u, line %d: %s\n", me.rank, __LINE__, #condition); \
            exit(1);                                                                  \
        }                                                                             \
    } while (0)
#define INFO(name, kind, member, content) \
    ((pmix_info_t){.key = name, .value = {.type = kind, .data.member = content}})
#define FLAG(name) INFO(name, PMIX_BOOL, flag, true)
#define TEXT(name, text) INFO(name, PMIX_STRING, string, text)
