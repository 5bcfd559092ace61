/* A PMIx tool. It prints a job's process table, a "row RANK HOST PID STATE STATUS PROGRAM" a rank.
 *
 *   pmix_tool find            attaches to the only job on this host, as pps does
 *   pmix_tool pid PID         attaches to the job of this launcher
 *   pmix_tool uri URI         attaches to the server at this address
 *   pmix_tool launch COMMAND  starts a launcher whose ranks are to be held, as mpir-shim does
 *
 * It then takes commands from its input: "table", "release", "kill RANK", and "wait", which prints
 * the job's status once it has ended. */
#include <pmix_tool.h>
#include <semaphore.h>
#include <unistd.h>

#include "pmix_test.h"

static pmix_proc_t me, job;
static sem_t ready, ended;
static int job_status;

static void on_event(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[],
                     size_t count, pmix_info_t results[], size_t result_count,
                     pmix_event_notification_cbfunc_fn_t done, void *state)
{
    bool is_the_jobs = false;
    int status = -1;

    for (size_t at = 0; at < count; at++) {
        if (PMIX_CHECK_KEY(&info[at], PMIX_NSPACE))
            PMIX_LOAD_PROCID(&job, info[at].value.data.string, PMIX_RANK_WILDCARD);
        if (PMIX_CHECK_KEY(&info[at], PMIX_EVENT_AFFECTED_PROC))
            is_the_jobs = strcmp(info[at].value.data.proc->nspace, job.nspace) == 0;
        if (PMIX_CHECK_KEY(&info[at], PMIX_EXIT_CODE))
            status = info[at].value.data.integer;
    }
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, state);
    if (code == PMIX_READY_FOR_DEBUG)
        sem_post(&ready);
    if (code == PMIX_EVENT_JOB_END && !job.nspace[0]) {
        fprintf(stderr, "the launcher has ended with status %d\n", status);
        _exit(1);
    }
    if (code == PMIX_EVENT_JOB_END && is_the_jobs) {
        job_status = status;
        sem_post(&ended);
    }
}

static void listen_for(pmix_status_t code)
{
    REQUIRE(PMIx_Register_event_handler(&code, 1, NULL, 0, on_event, NULL, NULL) >= 0);
}

static pmix_value_t *query(char *key, char *namespace)
{
    pmix_info_t qualifier = TEXT(PMIX_NSPACE, namespace), *results;
    pmix_query_t request = {.keys = (char *[]){key, NULL}};
    size_t count;

    if (namespace) {
        request.qualifiers = &qualifier;
        request.nqual = 1;
    }
    REQUIRE(PMIx_Query_info(&request, 1, &results, &count) == PMIX_SUCCESS && count == 1);
    return &results->value;
}

static void print_table(void)
{
    pmix_data_array_t *table = query(PMIX_QUERY_PROC_TABLE, job.nspace)->data.darray;
    pmix_proc_info_t *row = table->array;

    for (size_t at = 0; at < table->size; at++, row++)
        printf("row %u %s %d %s %d %s\n", row->proc.rank, row->hostname, (int)row->pid,
               row->state == PMIX_PROC_STATE_RUNNING ? "running" : "ended", row->exit_code,
               row->executable_name);
}

static void release(pmix_proc_t *whom)
{
    pmix_info_t info[] = {INFO(PMIX_EVENT_CUSTOM_RANGE, PMIX_PROC, proc, whom),
                          FLAG(PMIX_EVENT_NON_DEFAULT)};

    REQUIRE(PMIx_Notify_event(PMIX_DEBUGGER_RELEASE, &me, PMIX_RANGE_CUSTOM, info, 2, NULL, NULL) ==
            PMIX_SUCCESS);
}

static void kill_rank(pmix_rank_t rank)
{
    pmix_info_t directive = FLAG(PMIX_JOB_CTRL_KILL), *results;
    pmix_proc_t target = job;
    size_t count;

    target.rank = rank;
    /* The job may end before the answer has come. */
    PMIx_Job_control(&target, 1, &directive, 1, &results, &count);
}

static void attach(const char *how, char *where)
{
    pmix_info_t info = FLAG(PMIX_CONNECT_SYSTEM_FIRST);

    if (strcmp(how, "pid") == 0)
        info = INFO(PMIX_SERVER_PIDINFO, PMIX_PID, pid, atoi(where));
    if (strcmp(how, "uri") == 0)
        info = TEXT(PMIX_SERVER_URI, where);
    REQUIRE(PMIx_tool_init(&me, &info, 1) == PMIX_SUCCESS);
    /* The first namespace is that of the job which the launcher has started. */
    PMIX_LOAD_PROCID(&job, strtok(query(PMIX_QUERY_NAMESPACES, NULL)->data.string, ","),
                     PMIX_RANK_WILDCARD);
    listen_for(PMIX_EVENT_JOB_END);
}

static void launch(char **command)
{
    pmix_info_t role[] = {FLAG(PMIX_TOOL_DO_NOT_CONNECT), FLAG(PMIX_LAUNCHER)};
    pmix_info_t wishes[] = {FLAG(PMIX_DEBUG_STOP_IN_INIT), TEXT("test.wish", "unknown")};
    pmix_data_array_t array = {.type = PMIX_INFO, .size = 2, .array = wishes};
    pmix_info_t directives = INFO(PMIX_LAUNCH_DIRECTIVES, PMIX_DATA_ARRAY, darray, &array);
    pmix_info_t patience[] = {FLAG(PMIX_WAIT_FOR_CONNECTION),
                              INFO(PMIX_TIMEOUT, PMIX_INT, integer, 60)};
    /* libpmix frees the command's name when it has looked it up. */
    pmix_app_t app = {.cmd = strdup(command[0]), .argv = command, .maxprocs = 1};
    pmix_proc_t launcher = {.rank = 0};
    pmix_value_t *uri;

    REQUIRE(PMIx_tool_init(&me, role, 2) == PMIX_SUCCESS);
    REQUIRE(PMIx_Get(&me, PMIX_MYSERVER_URI, NULL, 0, &uri) == PMIX_SUCCESS);
    /* The launcher inherits this process's variables. */
    setenv(PMIX_LAUNCHER_RNDZ_URI, uri->data.string, 1);
    REQUIRE(PMIx_Spawn(&directives, 1, &app, 1, launcher.nspace) == PMIX_SUCCESS);
    REQUIRE(PMIx_tool_set_server(&launcher, patience, 2) == PMIX_SUCCESS);
    listen_for(PMIX_EVENT_JOB_END);
    listen_for(PMIX_READY_FOR_DEBUG);
    release(&launcher);
    sem_wait(&ready);
}

int main(int argc, char **argv)
{
    char line[64];
    unsigned rank;

    setlinebuf(stdout);
    sem_init(&ready, 0, 0);
    sem_init(&ended, 0, 0);
    if (strcmp(argv[1], "launch") == 0)
        launch(argv + 2);
    else
        attach(argv[1], argv[2]);
    print_table();
    while (fgets(line, sizeof line, stdin)) {
        if (strcmp(line, "table\n") == 0)
            print_table();
        if (strcmp(line, "release\n") == 0)
            release(&job);
        if (sscanf(line, "kill %u", &rank) == 1)
            kill_rank(rank);
        if (strcmp(line, "wait\n") == 0) {
            sem_wait(&ended);
            printf("status %d\n", job_status);
            /* The server is about to leave, and would not answer a farewell. */
            _exit(0);
        }
    }
    return PMIx_tool_finalize();
}
