/* Runs a job from C: `launch RANKS PROGRAM [ARGUMENTS]`. It prints each rank's place, its output and
 * its end, and gives up after a minute of silence. From the project's root:
 *
 *     cc examples/launch.c -o launch $(PKG_CONFIG_PATH=launcher/capi pkg-config --cflags --libs prun)
 *     ./launch 4 hostname
 */
#include <prun/launch.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static int check(int status) {
    if (status >= 0) return status;
    fprintf(stderr, "launch: %s\n", prun_launch_error());
    exit(2);
}

static void show(const prun_event *event) {
    size_t size;
    const char *text = prun_event_text(event, &size);
    const prun_plan *plan = prun_event_plan(event);
    switch (prun_event_kind(event)) {
    case PRUN_EVENT_PLACED:
        for (int rank = 0; rank < prun_plan_size(plan); rank++)
            printf("rank %d is on %s, CPUs [%s]\n", rank, prun_plan_host(plan, rank), prun_plan_cpus(plan, rank));
        break;
    case PRUN_EVENT_STDOUT: fwrite(text, 1, size, stdout); break;
    case PRUN_EVENT_STDERR: fwrite(text, 1, size, stderr); break;
    case PRUN_EVENT_NOTE: fprintf(stderr, "launch: %s\n", text); break;
    }
}

int main(int argc, char **argv) {
    if (argc < 3 || atoi(argv[1]) < 1) return fputs("usage: launch RANKS PROGRAM [ARGUMENTS]\n", stderr), 2;

    prun_job *job;
    prun_running *running;
    check(prun_job_create(&job));
    check(prun_job_add_program(job, atoi(argv[1]), (const char *const *)argv + 2));
    check(prun_job_set(job, "report-usage", "yes"));
    check(prun_job_set_input(job, 0));
    check(prun_job_start(job, &running, NULL));
    prun_job_free(job);

    prun_event *event;
    for (int status; (status = check(prun_running_next(running, 60, &event))) != PRUN_ENDED;) {
        if (status == PRUN_NOT_YET) check(prun_running_stop(running, SIGTERM));
        else show(event);
        prun_event_free(event);
    }

    prun_outcome *outcome;
    check(prun_running_wait(running, -1, &outcome));
    prun_running_free(running);
    for (int index = 0; index < prun_outcome_count(outcome); index++) {
        int code, signal;
        double seconds;
        if (prun_outcome_exit(outcome, index, &code, &signal) == PRUN_UNKNOWN) continue;
        prun_outcome_usage(outcome, index, PRUN_USAGE_ELAPSED, &seconds);
        printf("rank %d ended with %s %d after %.3f s\n", prun_outcome_rank(outcome, index),
               signal ? "signal" : "code", signal ? signal : code, seconds);
    }
    int status = prun_outcome_status(outcome);
    if (status) fprintf(stderr, "launch: %s\n", prun_outcome_report(outcome));
    prun_outcome_free(outcome);
    return status;
}
