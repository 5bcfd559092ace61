//! The parts of the man pages that `--help` lacks: a description and examples.

pub(crate) struct ManText {
    /// Paragraphs, separated by empty lines.
    pub(crate) description: &'static str,
    /// Each example's explanation and command line.
    pub(crate) examples: &'static [(&'static str, &'static str)],
}

/// Returns the text for the page of this command, if it has any.
pub(crate) fn of(command: &str) -> Option<ManText> {
    match command {
        "prun" => Some(PRUN),
        "prunctl" => Some(PRUNCTL),
        _ => None,
    }
}

const PRUN: ManText = ManText {
    description: "\
prun starts copies of PROGRAM, called ranks, on one or more hosts. It binds them to CPUs, forwards
their input, output and signals, and waits for them to end. It replaces mpirun, mpiexec, srun and
torchrun, and accepts the options of Open MPI, MPICH, Intel MPI and torchrun. Every rank is offered
PMIx, PMI-1 and PMI-2, so a program built with any of these MPIs starts without an extra option.

The hosts come from -H or --hostfile, or from the Slurm, PBS, LSF or Grid Engine job that prun runs
in. Without any of these, the job runs on this host. prun starts one daemon per host: with srun
inside a Slurm job, and with ssh otherwise. Over ssh, the other hosts do not need prun installed.

Without -n, prun starts one rank per slot. That is one per core on this host, or one per task in a
Slurm job. By default the ranks on a host divide its cores among themselves.

When a rank fails, prun ends the other ranks, reports the rank, its host and the cause, and exits
with that rank's status.",
    examples: &[
        ("Start four ranks on this host:", "prun -n 4 ./app"),
        (
            "Start four ranks on each of the hosts a and b, over ssh:",
            "prun -H a:4,b:4 ./app",
        ),
        (
            "In an sbatch script, start one rank per task of the job:",
            "prun ./app",
        ),
        (
            "Start two ranks per host, each with eight cores for its OpenMP threads:",
            "prun --hostfile hosts -N 2 --cpus-per-rank 8 -x OMP_NUM_THREADS=8 ./app",
        ),
        (
            "Start one PyTorch process per GPU, on the cores nearest to it:",
            "prun --hostfile hosts --nproc-per-node gpu train.py",
        ),
        (
            "Run two programs in one MPI_COMM_WORLD:",
            "prun -n 1 ./master : -n 7 ./worker",
        ),
        (
            "Show where the ranks would run, without starting them:",
            "prun -n 8 --map-by numa --dry-run ./app",
        ),
        (
            "End a job that hangs after ten minutes, and print its stack traces:",
            "prun -n 4 --timeout 10m --get-stack-traces ./app",
        ),
    ],
};

const PRUNCTL: ManText = ManText {
    description: "\
prunctl is the companion of prun. It shows what the ranks of a running job are doing, sends them
signals, checks that hosts are ready to run jobs, and starts and stops pools of daemons.

The commands that inspect a job see only your own jobs. Run them on the host where prun runs, or on
any host where the job has ranks.",
    examples: &[
        ("List your jobs and their ranks:", "prunctl ps"),
        ("Watch the ranks' CPU and memory:", "prunctl top"),
        ("Find out where a job hangs:", "prunctl stacks"),
        ("Send SIGUSR1 to ranks 0 to 3:", "prunctl signal USR1 0-3"),
        (
            "Check that the hosts can run a program:",
            "prunctl doctor --hostfile hosts ./app",
        ),
        (
            "Start daemons that later jobs use with prun --pool:",
            "prunctl pool start --hostfile hosts",
        ),
    ],
};
