/* Uses libprun as a workflow engine would. `launch_scenes SCENE [HOSTS]` prints nothing, and exits
 * with 0, if all is as prun/launch.h says. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <prun/coll.h>
#include <prun/launch.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int complaints = 2;
static const char *hosts;

#define CHECK(truth)                                                                                       \
    do {                                                                                                   \
        if (truth) break;                                                                                  \
        dprintf(complaints, "line %d: not %s; last error: %s\n", __LINE__, #truth, prun_launch_error());   \
        _exit(1);                                                                                          \
    } while (0)
#define OK(call) CHECK((call) == 0)
#define SAME(a, b) CHECK(strcmp(a, b) == 0)
#define REFUSED(call, words) CHECK((call) == PRUN_FAILED_ARGUMENT && strstr(prun_launch_error(), words))

static prun_job *script(int ranks, const char *text) {
    prun_job *job;
    OK(prun_job_create(&job));
    OK(prun_job_add_program(job, ranks, (const char *[]){"sh", "-c", text, NULL}));
    if (hosts) OK(prun_job_set(job, "hosts", hosts));
    return job;
}

static prun_running *start(prun_job *job, prun_input **input) {
    prun_running *running;
    OK(prun_job_start(job, &running, input));
    prun_job_free(job);
    return running;
}

/* The next line of stdout, which lasts until this thread's next call. */
static const char *line(prun_running *running, int *rank) {
    static _Thread_local char text[4096];
    for (int kind = 0; kind != PRUN_EVENT_STDOUT;) {
        prun_event *event;
        OK(prun_running_next(running, -1, &event));
        kind = prun_event_kind(event);
        snprintf(text, sizeof text, "%s", prun_event_text(event, NULL));
        if (rank && kind == PRUN_EVENT_STDOUT) *rank = prun_event_rank(event);
        prun_event_free(event);
    }
    text[strcspn(text, "\n")] = 0;
    return text;
}

static prun_outcome *outcome_of(prun_running *running) {
    prun_outcome *outcome;
    OK(prun_running_wait(running, -1, &outcome));
    prun_running_free(running);
    return outcome;
}

static int status_of(prun_running *running) {
    prun_outcome *outcome = outcome_of(running);
    int status = prun_outcome_status(outcome);
    prun_outcome_free(outcome);
    return status;
}

static void plans(void) {
    prun_job *job = script(3, "touch ran");
    prun_plan *plan;
    CHECK(prun_job_add_program(job, 1, (const char *[]){"true", NULL}) == 1);
    OK(prun_job_set(job, "hosts", "a:2,b:2"));
    OK(prun_job_set(job, "map-by", "package"));
    OK(prun_job_set_for_program(job, 1, "env", "ROLE=last=one"));
    OK(prun_job_plan(job, "package:2 core:4 pu:1", &plan));
    prun_job_free(job);
    CHECK(prun_plan_size(plan) == 4 && prun_plan_program(plan, 3) == 1 && prun_plan_local_rank(plan, 3) == 1);
    SAME(prun_plan_host(plan, 2), "b");
    SAME(prun_plan_cpus(plan, 1), "4-7");
    SAME(prun_plan_variable(plan, 3, "ROLE"), "last=one");
    SAME(prun_plan_notes(plan), "");
    CHECK(!prun_plan_variable(plan, 0, "ROLE") && !prun_plan_host(plan, 4) && !prun_plan_cpus(plan, -1));
    prun_plan_free(plan);

    job = script(2, "touch ran");
    OK(prun_job_set(job, "bind-to", "none"));
    OK(prun_job_plan(job, NULL, &plan));
    SAME(prun_plan_cpus(plan, 1), "");
    prun_plan_free(plan);
    OK(prun_job_set(job, "hosts", "localhost:1"));
    CHECK(prun_job_plan(job, NULL, &plan) == PRUN_FAILED_REQUEST && !plan && strstr(prun_launch_error(), "slot"));
    prun_job_free(job);
    CHECK(access("ran", F_OK) < 0);
}

static void refusals(void) {
    prun_job *job;
    prun_running *running;
    prun_event *event;
    REFUSED(prun_job_create(NULL), "NULL");
    OK(prun_job_create(&job));
    REFUSED(prun_job_start(job, &running, NULL), "no program");
    REFUSED(prun_job_add_program(job, 1, NULL), "name is NULL");
    REFUSED(prun_job_add_program(job, -1, (const char *[]){"true", NULL}), "-1");
    REFUSED(prun_job_set(job, "bindto", "core"), "did you mean 'bind-to'");
    REFUSED(prun_job_set(job, "bind-to", "croe"), "core");
    REFUSED(prun_job_set(job, "wdir", "/"), "prun_job_set_for_program");
    REFUSED(prun_job_set(job, "timeout", "-1"), "seconds");
    REFUSED(prun_job_set(job, "timeout", "1e99"), "seconds");
    REFUSED(prun_job_set(job, "npernode", "99999999999"), "from 1 to");
    REFUSED(prun_job_set(job, "hosts", "\xff"), "UTF-8");
    REFUSED(prun_job_set(job, "hostfile", "absent"), "absent");
    REFUSED(prun_job_set(job, "grace", NULL), "NULL");
    REFUSED(prun_job_set_for_program(job, 0, "wdir", "/"), "no program 0");
    REFUSED(prun_job_set_input(job, 900), "descriptor 900");
    REFUSED(prun_running_next(NULL, 0, &event), "NULL");
    REFUSED(prun_outcome_status(NULL), "NULL");
    CHECK(!prun_event_text(NULL, NULL) && !prun_event_plan(NULL) && !prun_outcome_report(NULL));
    prun_running_free(NULL), prun_input_close(NULL), prun_report_free(NULL);

    OK(prun_job_add_program(job, 1, (const char *[]){"no-such-program", NULL}));
    OK(prun_job_start(job, &running, NULL));
    REFUSED(prun_running_signal(running, 0), "no signal 0");
    REFUSED(prun_running_next(running, NAN, &event), "not a number");
    prun_outcome *outcome = outcome_of(running);
    CHECK(prun_outcome_failure(outcome, NULL) == PRUN_FAILED_PROGRAM && prun_outcome_status(outcome) == 127);
    CHECK(prun_outcome_exit(outcome, 0, NULL, NULL) == PRUN_UNKNOWN);
    REFUSED(prun_outcome_usage(outcome, 0, 0, NULL), "no measure 0");
    OK(prun_job_set(job, "agent", "absent"));
    CHECK(prun_job_start(job, &running, NULL) == PRUN_FAILED_HOST && !running);
    CHECK(strstr(prun_launch_error(), "/absent: No such file"));
}

/* Far more than the buffers hold goes through the last rank and back, in one thread. */
static void input(void) {
    enum { SIZE = 4 << 20 };
    char *data = malloc(SIZE);
    for (int at = 0; at < SIZE; at++) data[at] = at % 251;
    prun_job *job = script(2, "cat /dev/stdin");
    OK(prun_job_set(job, "timeout", "10m"));
    OK(prun_job_set(job, "stdin", "1,4-7"));
    OK(prun_job_set(job, "stdin", "1-1"));
    prun_input *in;
    prun_running *running = start(job, &in);
    size_t sent, more, back = 0;
    CHECK(prun_input_write(in, data, SIZE, 0.01, &sent) == PRUN_NOT_YET && sent < SIZE);
    struct pollfd both[] = {{prun_running_descriptor(running), POLLIN, 0}, {prun_input_descriptor(in), POLLOUT, 0}};
    for (int status = 0; status != PRUN_ENDED;) {
        CHECK(poll(both, in ? 2 : 1, -1) > 0);
        if (in && prun_input_write(in, data + sent, SIZE - sent, 0, &more) == 0) prun_input_close(in), in = NULL;
        else if (in) sent += more;
        if (!both[0].revents) continue;
        prun_event *event;
        CHECK((status = prun_running_next(running, 0, &event)) != PRUN_NOT_YET);
        if (status == 0 && prun_event_kind(event) == PRUN_EVENT_STDOUT) {
            const char *text = prun_event_text(event, &more);
            CHECK(prun_event_rank(event) == 1 && back + more <= SIZE && !memcmp(text, data + back, more));
            back += more;
        }
        prun_event_free(event);
    }
    CHECK(back == SIZE && status_of(running) == 0);

    /* A reader that leaves must not cost us our life. */
    signal(SIGPIPE, SIG_DFL);
    running = start(script(1, "head -c 1 >/dev/null"), &in);
    CHECK(prun_input_write(in, data, SIZE, -1, NULL) == PRUN_ENDED);
    CHECK(prun_input_write(in, data, 1, -1, NULL) == PRUN_ENDED && status_of(running) == 0);
    prun_input_close(in);
}

static void waits(void) {
    prun_outcome *outcome;
    prun_input *in;
    prun_running *running = start(script(1, "yes & read x; kill $!; exit 3"), &in);
    CHECK(prun_running_wait(running, 0, &outcome) == PRUN_NOT_YET && !outcome);
    SAME(line(running, NULL), "y");
    CHECK(prun_running_wait(running, 0.05, &outcome) == PRUN_NOT_YET);
    prun_input_close(in);
    while (prun_running_wait(running, 0, &outcome) == PRUN_NOT_YET)
        poll(&(struct pollfd){prun_running_descriptor(running), POLLIN, 0}, 1, -1);
    CHECK(prun_outcome_status(outcome) == 3 && status_of(running) == 3);

    prun_job *job = script(2, "sleep 600");
    OK(prun_job_set(job, "timeout", "100ms"));
    outcome = outcome_of(start(job, NULL));
    CHECK(prun_outcome_failure(outcome, NULL) == PRUN_FAILED_TIMEOUT && prun_outcome_status(outcome) == 124);
}

static void results(void) {
    prun_job *job = script(3, "case $PRUN_RANK in 0) exec dd if=/dev/zero of=/dev/null bs=40M count=1 ;;"
                              "1) exit 7 ;; 2) kill -USR1 $$ ;; esac");
    OK(prun_job_set(job, "keep-going", "yes"));
    OK(prun_job_set(job, "report-usage", "yes"));
    prun_outcome *outcome = outcome_of(start(job, NULL));
    int code, signal, rank;
    CHECK(prun_outcome_count(outcome) == 3 && prun_outcome_rank(outcome, 2) == 2 && prun_outcome_job(outcome, 2) == 0);
    CHECK(prun_outcome_exit(outcome, 0, &code, &signal) == 0 && code == 0 && signal == 0);
    CHECK(prun_outcome_exit(outcome, 1, &code, &signal) == 0 && code == 7 && signal == 0);
    CHECK(prun_outcome_exit(outcome, 2, &code, &signal) == 0 && code == -1 && signal == SIGUSR1);
    CHECK(prun_outcome_failure(outcome, &rank) == PRUN_FAILED_RANK && (rank == 1 || rank == 2));
    CHECK(strstr(prun_outcome_report(outcome), prun_outcome_host(outcome, rank)));
    double memory, started;
    OK(prun_outcome_usage(outcome, 0, PRUN_USAGE_PEAK_MEMORY, &memory));
    OK(prun_outcome_usage(outcome, 0, PRUN_USAGE_STARTED, &started));
    CHECK(memory > 40 << 20 && memory < 400 << 20 && fabs(started - time(NULL)) < 600);
}

static void signals(void) {
    prun_running *running = start(script(2, "trap 'echo one' USR1; trap 'echo two' USR2; echo up;"
                                            "while :; do sleep 600 & wait; done"), NULL);
    int rank;
    char *report;
    line(running, NULL);
    line(running, NULL);
    OK(prun_running_signal_ranks(running, SIGUSR1, 0, (int[]){1}, 1));
    CHECK(!strcmp(line(running, &rank), "one") && rank == 1);
    OK(prun_running_signal(running, SIGUSR2));
    SAME(line(running, NULL), "two");
    SAME(line(running, NULL), "two");
    REFUSED(prun_running_signal_ranks(running, SIGUSR1, 0, (int[]){2}, 1), "rank 2");
    OK(prun_running_snapshot(running, &report));
    CHECK(strstr(report, "PID"));
    prun_report_free(report);
    OK(prun_running_stacks(running, 0, &report));
    CHECK(strstr(report, "0 on ") && strstr(report, "1 on ") && !strstr(report, "not started"));
    prun_report_free(report);
    OK(prun_running_stop(running, SIGHUP));
    prun_outcome *outcome;
    OK(prun_running_wait(running, -1, &outcome));
    CHECK(prun_outcome_failure(outcome, NULL) == PRUN_FAILED_STOPPED && prun_outcome_status(outcome) == 129);
    CHECK(prun_running_stacks(running, 0, &report) == PRUN_ENDED && !report);
    prun_running_free(running);
}

static void freeing(void) {
    prun_running *running = start(script(2, "trap '' TERM; setsid sleep 600 & echo $$ $!; exec yes >&2"), NULL);
    int pids[4];
    for (int at = 0; at < 4; at += 2) CHECK(sscanf(line(running, NULL), "%d %d", pids + at, pids + at + 1) == 2);
    for (int at = 0; at < 4; at++) OK(kill(pids[at], 0));
    prun_running_free(running);
    for (int at = 0; at < 4; at++) CHECK(kill(pids[at], 0) < 0 && errno == ESRCH);
    /* Also before it has got anywhere. */
    prun_running_free(start(script(2, "sleep 600"), NULL));
}

/* The test sees that nothing is left. */
static void leaving(void) {
    line(start(script(1, "echo up; sleep 600"), NULL), NULL);
    _exit(0);
}

enum { THREADS = 16, ROUNDS = 3 };
static pthread_barrier_t all_run;
static prun_job *shared_job;

static void *work(void *number) {
    for (int round = 0; round < ROUNDS; round++) {
        prun_running *running;
        prun_input *in;
        char text[32];
        OK(prun_job_start(shared_job, &running, &in));
        SAME(line(running, NULL), "up");
        pthread_barrier_wait(&all_run);
        int code = (int)(intptr_t)number * ROUNDS + round;
        OK(prun_input_write(in, text, sprintf(text, "%d\n", code), -1, NULL));
        CHECK(atoi(line(running, NULL)) == code && status_of(running) == code);
        prun_input_close(in);
    }
    /* A job outlives the thread that started it. */
    return start(script(1, "until [ -e joined ]; do sleep 0.1; done"), NULL);
}

static void threads(void) {
    pthread_t all[THREADS];
    void *left[THREADS];
    shared_job = script(2, "[ $PRUN_RANK = 0 ] || exit 0; echo up; read code; echo $code; exit $code");
    pthread_barrier_init(&all_run, NULL, THREADS);
    for (intptr_t at = 0; at < THREADS; at++) OK(pthread_create(all + at, NULL, work, (void *)at));
    for (int at = 0; at < THREADS; at++) OK(pthread_join(all[at], left + at));
    close(creat("joined", 0600));
    for (int at = 0; at < THREADS; at++) OK(status_of(left[at]));
}

/* All about this process that a library could change. */
struct state {
    struct { void (*handler)(int); int flags, blocked; } signals[65];
    struct { int flags, status; } descriptors[256];
    int reaper, has_pmix;
    struct rlimit files;
    cpu_set_t cpus;
    unsigned long variables;
};

static void take(struct state *state) {
    memset(state, 0, sizeof *state);
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number < 65; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) < 0) continue;
        state->signals[number].handler = action.sa_handler;
        state->signals[number].flags = action.sa_flags;
        state->signals[number].blocked = sigismember(&mask, number);
    }
    for (int fd = 0; fd < 256; fd++)
        state->descriptors[fd].flags = fcntl(fd, F_GETFD), state->descriptors[fd].status = fcntl(fd, F_GETFL);
    prctl(PR_GET_CHILD_SUBREAPER, &state->reaper);
    getrlimit(RLIMIT_NOFILE, &state->files);
    sched_getaffinity(0, sizeof state->cpus, &state->cpus);
    for (char **entry = environ; *entry; entry++)
        for (char *at = *entry; *at; at++) state->variables = state->variables * 31 + *at;
    FILE *maps = fopen("/proc/self/maps", "re");
    for (char text[512]; fgets(text, sizeof text, maps);) state->has_pmix |= !!strstr(text, "libpmix");
    fclose(maps);
}

static atomic_int caught, reaped;
static void catch(int number) { caught = number; }

static void host(void) {
    static struct state before, during, after;
    sigset_t usr2;
    sigemptyset(&usr2), sigaddset(&usr2, SIGUSR2);
    sigprocmask(SIG_BLOCK, &usr2, NULL);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = catch}, NULL);
    signal(SIGHUP, SIG_IGN);
    CHECK(dup2(open("/dev/null", O_RDONLY), 77) == 77);
    pid_t own = fork();
    if (own == 0) _exit(42);
    OK(waitid(P_PID, own, &(siginfo_t){0}, WEXITED | WNOWAIT));
    take(&before);

    /* The rank inherits neither our descriptor nor what we did to signals. */
    prun_input *in;
    prun_running *running = start(script(1, "[ ! -e /dev/fd/77 ] && echo $(grep -E 'Sig(Blk|Ign)' /proc/self/status); cat"), &in);
    unsigned long blocked, ignored;
    CHECK(sscanf(line(running, NULL), "SigBlk: %lx SigIgn: %lx", &blocked, &ignored) == 2);
    CHECK(blocked == 0 && (ignored & 0x7fffffff) == 0);
    CHECK(prun_running_descriptor(running) >= 0);
    take(&during);
    for (int fd = 0; fd < 256; fd++)
        if (before.descriptors[fd].flags < 0 && during.descriptors[fd].flags == FD_CLOEXEC)
            during.descriptors[fd] = before.descriptors[fd];
    CHECK(!memcmp(&before, &during, sizeof before) && !during.has_pmix);
    /* The job's thread takes no signal of ours, and one for our group does not reach the job. */
    kill(getpid(), SIGUSR2);
    CHECK(sigwaitinfo(&usr2, NULL) == SIGUSR2);
    CHECK(getpgrp() == getpid());
    kill(0, SIGINT);
    CHECK(caught == SIGINT);
    prun_input_close(in);
    OK(status_of(running));

    take(&after);
    CHECK(!memcmp(&before, &after, sizeof before));
    int status;
    CHECK(wait(&status) == own && WEXITSTATUS(status) == 42);
    CHECK(wait(NULL) < 0 && errno == ECHILD);
}

static void few_jobs(void) {
    for (int round = 0; round < 5; round++) {
        prun_running *running = start(script(1, "echo ran; exit 5"), NULL);
        SAME(line(running, NULL), "ran");
        CHECK(status_of(running) == 5);
    }
    freeing();
}

static void *reap(void *unused) {
    for (;;)
        if (waitpid(-1, NULL, 0) > 0) reaped++;
        else sched_yield();
    return unused;
}

static void reaping(void) {
    OK(pthread_create(&(pthread_t){0}, NULL, reap, NULL));
    /* Until the race with the library has gone our way. */
    while (!reaped) few_jobs();
}

static void ignoring(void) {
    signal(SIGCHLD, SIG_IGN);
    /* With this, a wait for any child would last until all have ended. */
    pid_t own = fork();
    if (own == 0) pause();
    few_jobs();
    OK(kill(own, SIGKILL));
    CHECK(signal(SIGCHLD, SIG_DFL) == SIG_IGN);
}

static void daemonic(void) {
    complaints = fcntl(2, F_DUPFD, 100);
    close(0), close(1), close(2);
    OK(chdir("/"));
    few_jobs();
}

/* A copy of us, as Python's multiprocessing makes them, holds the job's descriptors. */
static void forking(void) {
    prun_input *in;
    prun_running *running = start(script(1, "cat"), &in);
    pid_t tidy = fork();
    if (tidy == 0) prun_input_close(in), prun_running_free(running), _exit(0);
    pid_t lasting = fork();
    if (lasting == 0) pause();
    int status;
    CHECK(waitpid(tidy, &status, 0) == tidy && status == 0);
    OK(prun_input_write(in, "alive\n", 6, -1, NULL));
    SAME(line(running, NULL), "alive");
    prun_input_close(in);
    prun_outcome *outcome;
    char *report;
    OK(prun_running_wait(running, -1, &outcome));
    prun_outcome_free(outcome);
    CHECK(prun_running_snapshot(running, &report) == PRUN_ENDED);
    OK(status_of(running));
    OK(kill(lasting, SIGKILL));
}

/* The test has started a pool of this name on n2. */
static void pooled(void) {
    prun_job *job = script(1, "hostname");
    prun_running *running;
    OK(prun_job_set(job, "pool", "yes"));
    CHECK(prun_job_start(job, &running, NULL) < 0 && strstr(prun_launch_error(), "pool"));
    OK(prun_job_set(job, "pool-name", "engine"));
    running = start(job, NULL);
    SAME(line(running, NULL), "n2");
    OK(status_of(running));
}

/* SPAWNER names an MPI program whose child exits with 7. */
static void spawning(void) {
    prun_running *running = start(script(1, "exec $SPAWNER crash"), NULL);
    prun_event *event;
    int placed = 0, index, code;
    for (; prun_running_next(running, -1, &event) == 0; prun_event_free(event)) {
        if (prun_event_kind(event) != PRUN_EVENT_PLACED) continue;
        CHECK(prun_event_job(event) == placed++ && prun_plan_size(prun_event_plan(event)) == 1);
        CHECK(prun_plan_host(prun_event_plan(event), 0));
    }
    prun_outcome *outcome = outcome_of(running);
    CHECK(placed == 2 && prun_outcome_count(outcome) == 2);
    CHECK(prun_outcome_failure(outcome, &index) == PRUN_FAILED_RANK);
    CHECK(prun_outcome_job(outcome, index) == 1 && prun_outcome_rank(outcome, index) == 0);
    CHECK(prun_outcome_exit(outcome, index, &code, NULL) == 0 && code == 7);
    prun_outcome_free(outcome);
}

/* Both libraries in one program, which starts itself. */
static void both(void) {
    if (getenv("PRUN_RANK")) {
        prun_team *team;
        OK(prun_team_world(&team));
        printf("%d\n", prun_team_size(team));
        prun_team_free(team);
        return;
    }
    prun_job *job;
    OK(prun_job_create(&job));
    OK(prun_job_add_program(job, 2, (const char *[]){program_invocation_name, "both", NULL}));
    CHECK(prun_team_size(NULL) == PRUN_ERR_ARGUMENT);
    REFUSED(prun_job_set(job, "torch", "perhaps"), "yes or no");
    CHECK(strstr(prun_last_error(), "team"));
    prun_running *running = start(job, NULL);
    SAME(line(running, NULL), "2");
    OK(status_of(running));
}

int main(int argc, char **argv) {
#define SCENE(name) {#name, name}
    static const struct { const char *name; void (*play)(void); } scenes[] = {
        SCENE(plans),   SCENE(refusals), SCENE(input),    SCENE(waits),    SCENE(results),
        SCENE(signals), SCENE(freeing),  SCENE(threads),  SCENE(host),     SCENE(reaping),
        SCENE(ignoring), SCENE(daemonic), SCENE(forking), SCENE(both),     SCENE(leaving),
        SCENE(pooled),  SCENE(spawning),
    };
    hosts = argc > 2 ? argv[2] : NULL;
    for (size_t at = 0; argc > 1 && at < sizeof scenes / sizeof *scenes; at++)
        if (!strcmp(argv[1], scenes[at].name)) return scenes[at].play(), 0;
    return fputs("no such scene\n", stderr), 2;
}
