/* Starts and supervises parallel jobs. Link with -lprun (pkg-config: prun).
 *
 * The library installs no signal handler, raises no SIGPIPE, prints nothing and loads no libpmix. A
 * job costs this process one thread, one child and a few descriptors, which are closed on exec.
 * The child is the `prun` binary of the same version: see the option "agent".
 *
 * Any thread may use a handle, and several at once may call the functions that take it as const.
 * Strings and lists that are passed in are copied. Text that is returned as const lasts until its
 * handle is freed. The functions that free a handle accept NULL. A limit in `seconds` may be 0,
 * and a negative one is none. Functions return a status unless they say otherwise; those that
 * return a number give a negative status on failure, and those that return a pointer NULL. */
#ifndef PRUN_LAUNCH_H
#define PRUN_LAUNCH_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A status is 0 or one of these. The negative ones are failures; later versions may add more. */
enum {
    PRUN_NOT_YET = 1, /* The time limit of the call passed, or the job waits for room in its pool. */
    PRUN_ENDED = 2,   /* The job is over. */
    PRUN_UNKNOWN = 3, /* There is no such result. */
    PRUN_FAILED_OTHER = -1,
    PRUN_FAILED_ARGUMENT = -2, /* The call was refused, and nothing has changed. */
    PRUN_FAILED_REQUEST = -3,  /* The job cannot be run as described. */
    PRUN_FAILED_HOST = -4,     /* A host, or prun itself, failed. */
    PRUN_FAILED_PROGRAM = -5,  /* A program could not be found or executed. */
    PRUN_FAILED_RANK = -6,     /* A rank failed or aborted the job. */
    PRUN_FAILED_TIMEOUT = -7,  /* The job ran past its "timeout". */
    PRUN_FAILED_STOPPED = -8   /* The job's owner, or Slurm, stopped it. */
};

/* Describes this thread's latest failed call of this library. The text lasts until its next one. */
const char *prun_launch_error(void);

/* Such as "0.1.0". */
const char *prun_launch_version(void);

/* Describing a job */

typedef struct prun_job prun_job;

int prun_job_create(prun_job **job);

/* Adds `ranks` ranks of a program, after those added before; with 0 it fills the slots. `argv` is
 * the program and its arguments, and ends with NULL. Returns the program's number, from 0. */
int prun_job_add_program(prun_job *job, int ranks, const char *const argv[]);

/* Sets an option. Unless described here, it takes the values of `prun --NAME` and means the same.
 * No option is taken from prun's settings files or PRUN_* variables. A name with + adds to a list;
 * of the others the last value counts.
 *
 * "yes" or "no":
 *     "no-allocation" "nolocal" "oversubscribe" "use-hwthread-cpus" "nearest-nic" "torch"
 *     "keep-going" "merge-stderr-to-stdout" "report-bindings" "get-stack-traces" "stop-on-exec"
 *     "preload-binary" "pool" "no-tree" "allow-no-finalize" "probe-all" "allow-unencrypted"
 *     "mpi-profile"      rank 0 ends with the ranks' time in MPI, and whom they waited for
 *     "backtrace"
 *     "report-usage"     measure the ranks, for prun_outcome_usage
 *     "terminal"         each rank's stdout is a terminal, so that it is flushed at every line
 * A count:
 *     "npernode" "npersocket" "cpus-per-rank" "gpus-per-rank" "usize" "fanout" "concurrent-logins"
 *     "ppn" "depth"
 * A time, such as 90 or 0.5 (seconds), 10m or 1:30:00:
 *     "timeout" "grace" "start-timeout" "liveness-timeout"
 * Text:
 *     "hosts" "hostfile" "rankfile" "map-by" "bind-to" "rank-by" "cpu-list" "membind" "dialect"
 *     "iface" "prefix" "forward-env" "pool-name" "gdb" "host" + "ssh-args" + "preload-files" +
 *     "default-slots" "nnodes" "exclude-cpus" "propagate" "port-range" "unset-env" +
 *     "env" +            NAME=VALUE sets a variable, and NAME or a pattern forwards ours, as -x
 *     "path" +           folders, parted by colons, that are searched for programs before PATH
 *     "preload-file" +   a file to copy to every host
 *     "stdin"            who reads the input: all, none, or ranks such as 1,4-7; by default 0
 *     "accelerate"       yes, no, tune, report or verify
 *     "launcher"         auto, ssh, builtin-ssh, rsh, slurm or fork
 *     "ssh"              the program that logs in to a host; words after it add to its arguments
 *     "ssh-arg" +        one argument for it
 *     "agent"            the prun binary; by default the one beside this library or in ../bin */
int prun_job_set(prun_job *job, const char *name, const char *value);

/* As prun_job_set, for one program:
 *     "np" "wdir" "pset" "env" + "unset-env" + "forward-env" "hosts" "host" + "hostfile" */
int prun_job_set_for_program(prun_job *job, int program, const char *name, const char *value);

/* The ranks' input comes from a copy of this descriptor, which the prun_job holds until it is freed.
 * With -1, as at first, they read /dev/null. */
int prun_job_set_input(prun_job *job, int descriptor);

/* Jobs that were started from it run on. */
void prun_job_free(prun_job *job);

/* Plans: where ranks run */

typedef struct prun_plan prun_plan;

/* Places the job, and starts no rank. With `topology` NULL the hosts are asked for theirs. Given an
 * hwloc XML file or a shape such as "package:2 core:8 pu:1", no host is contacted. */
int prun_job_plan(const prun_job *job, const char *topology, prun_plan **plan);

/* These return the number of ranks, a rank's program, and its position among its host's ranks. */
int prun_plan_size(const prun_plan *plan);
int prun_plan_program(const prun_plan *plan, int rank);
int prun_plan_local_rank(const prun_plan *plan, int rank);

const char *prun_plan_host(const prun_plan *plan, int rank);

/* The OS indexes of a rank's CPUs, such as "0-3,8"; "" if it is unbound. */
const char *prun_plan_cpus(const prun_plan *plan, int rank);

/* A variable that prun sets for a rank, such as CUDA_VISIBLE_DEVICES; NULL if it sets none. */
const char *prun_plan_variable(const prun_plan *plan, int rank, const char *name);

/* Lines that the user should read; "" if there are none. */
const char *prun_plan_notes(const prun_plan *plan);

void prun_plan_free(prun_plan *plan);

/* Running a job */

typedef struct prun_running prun_running;
typedef struct prun_input prun_input;
typedef struct prun_event prun_event;
typedef struct prun_outcome prun_outcome;

/* Starts the job, which can be done any number of times. What goes wrong after this call is told
 * by the outcome. Unless `input` is NULL, the ranks read what is written to it. The call reads
 * the environment, which no other thread may change meanwhile. */
int prun_job_start(const prun_job *job, prun_running **running, prun_input **input);

/* One thread at a time may call the next three for a job. */

/* Takes the next event, or gives PRUN_NOT_YET or PRUN_ENDED. Ranks that write are held back while
 * their output is not taken. */
int prun_running_next(prun_running *running, double seconds, prun_event **event);

/* Returns a descriptor for an event loop, never to be read or closed. It is readable while an
 * event waits, and from the job's end on. */
int prun_running_descriptor(prun_running *running);

/* Waits for the job's end, and discards the events that were not taken. After PRUN_NOT_YET the
 * job runs on. Each later call gives the outcome again. */
int prun_running_wait(prun_running *running, double seconds, prun_outcome **outcome);

/* Other threads may call the next five meanwhile. */

/* Signals every running rank's process group. Ranks that start later do not get it. */
int prun_running_signal(const prun_running *running, int signal);

/* The same for these ranks of a job (0, unless it was spawned), or PRUN_NOT_YET or PRUN_ENDED. */
int prun_running_signal_ranks(const prun_running *running, int signal, int job, const int *ranks, size_t count);

/* Ends the job with status 128 + `signal`: ranks get that signal, and SIGKILL after the "grace". */
int prun_running_stop(const prun_running *running, int signal);

/* Text for people, as `prunctl ps` and `prunctl stacks` print it, or PRUN_NOT_YET or PRUN_ENDED.
 * With `full` 0 the stacks are those of the main threads, down to their call of MPI. */
int prun_running_snapshot(const prun_running *running, char **report);
int prun_running_stacks(const prun_running *running, int full, char **report);
void prun_report_free(char *report);

/* Kills the job if it runs, and waits until nothing of it is left. In a forked copy of this
 * process it leaves the job alone, and no other function may be used on it there. */
void prun_running_free(prun_running *running);

/* Input */

/* Writes all the bytes, or gives PRUN_NOT_YET or PRUN_ENDED. Unless it is NULL, `written` receives
 * how many went. Readers wait while their output is not taken, so write with a limit, or from
 * another thread than the one that takes events. */
int prun_input_write(prun_input *input, const void *bytes, size_t size, double seconds, size_t *written);

/* Returns a descriptor for an event loop, never to be written or closed. */
int prun_input_descriptor(const prun_input *input);

/* Ends the input, and frees the handle. */
void prun_input_close(prun_input *input);

/* Events */

/* Each kind with its text. Pass over those that you do not know. */
enum {
    PRUN_EVENT_AWAITING = 1, /* The start is slow: the hosts that are not up yet, one a line. */
    PRUN_EVENT_PLACED,       /* A job was placed; comes before its output, and has a plan. */
    PRUN_EVENT_BOUND,        /* With "report-bindings": each rank's CPUs by the kernel, one a line. */
    PRUN_EVENT_PHASE,        /* A phase ended: its name. After "start ranks", all ranks run. */
    PRUN_EVENT_STDOUT,       /* A rank's bytes: whole lines, but for prompts and the like. */
    PRUN_EVENT_STDERR,
    PRUN_EVENT_NOTE          /* A line that the user should read. */
};

/* These return their number. The job is 0, but for those that ranks spawn; only output has a rank. */
int prun_event_kind(const prun_event *event);
int prun_event_job(const prun_event *event);
int prun_event_rank(const prun_event *event);

/* A NUL follows the text, but output may hold others. `size` may be NULL. */
const char *prun_event_text(const prun_event *event, size_t *size);

/* How long a phase took. */
double prun_event_seconds(const prun_event *event);

/* NULL for other kinds than PRUN_EVENT_PLACED. It is freed with the event. */
const prun_plan *prun_event_plan(const prun_event *event);

void prun_event_free(prun_event *event);

/* Outcomes. The pointers that receive results may be NULL. */

/* Returns the status with which the prun command would exit. */
int prun_outcome_status(const prun_outcome *outcome);

/* 0, or the kind of the job's first failure. `index` receives the entry of the rank that failed,
 * which is that rank unless it was spawned; or -1. */
int prun_outcome_failure(const prun_outcome *outcome, int *index);

/* What happened, for the user; "" if all went well. */
const char *prun_outcome_report(const prun_outcome *outcome);

/* Returns the number of entries: the job's ranks, each at its own index, and then those of the jobs
 * that it spawned. There are none if the job ended before it was launched. */
int prun_outcome_count(const prun_outcome *outcome);
int prun_outcome_job(const prun_outcome *outcome, int index);
int prun_outcome_rank(const prun_outcome *outcome, int index);
const char *prun_outcome_host(const prun_outcome *outcome, int index);

/* A rank's exit code and 0, or -1 and the signal that killed it. PRUN_UNKNOWN if it never started,
 * or its host was lost. */
int prun_outcome_exit(const prun_outcome *outcome, int index, int *code, int *signal);

enum {
    PRUN_USAGE_STARTED = 1, /* Seconds since 1970, by its host's clock. */
    PRUN_USAGE_ELAPSED,     /* Seconds, as are the two CPU times. */
    PRUN_USAGE_USER,
    PRUN_USAGE_SYSTEM,
    PRUN_USAGE_PEAK_MEMORY  /* Bytes. */
};

/* PRUN_UNKNOWN as above, and without the option "report-usage". */
int prun_outcome_usage(const prun_outcome *outcome, int index, int measure, double *value);

void prun_outcome_free(prun_outcome *outcome);

#ifdef __cplusplus
}
#endif
#endif
