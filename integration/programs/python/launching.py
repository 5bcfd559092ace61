"""Tests of the package's jobs, pools and executor: launching.py CLASS."""

import array
import asyncio
import contextlib
import datetime
import io
import os
import pickle
import signal
import subprocess
import sys
import time
import unittest
from collections.abc import Callable
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path

import prun

# Says "up", and on a signal says its name and ends.
TRAPS = """for name in INT TERM USR1; do trap "echo got $name; exit" $name; done
    echo up; while :; do sleep 0.02; done 2>/dev/null"""


def sh(script: str) -> list[str]:
    return ["sh", "-c", script]


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.005)


def start_script(source: str) -> subprocess.Popen[str]:
    Path("script.py").write_text(source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "script.py", TRAPS], text=True, **pipes)


class Jobs(unittest.TestCase):
    def test_outcome_and_options(self) -> None:
        os.mkdir("a b")
        os.environ["HIDDEN"] = "x"
        outcome = prun.run(
            [*sh('echo "$PRUN_RANK $0 $1 $A $HIDDEN ${PWD##*/}"; echo no >&2'), "$(x) é", 7],
            n=3,
            cwd=Path("a b").absolute(),
            env={"A": "1,2=3", "HIDDEN": None},
            bind_to="none",
            oversubscribe=True,
            timeout=datetime.timedelta(minutes=5),
            grace=1e-5,
            hostfile=None,
            report_usage=True,
            capture_output=True,
        )
        self.assertEqual((outcome.returncode, outcome.failure, outcome.report), (0, None, ""))
        self.assertEqual(outcome.stdout, "".join(f"{r} $(x) é 7 1,2=3  a b\n" for r in range(3)))
        self.assertEqual([rank.stderr for rank in outcome.ranks], ["no\n"] * 3)
        self.assertGreater(outcome.ranks[2].usage.peak_memory, 0)

    def test_several_programs_and_hosts(self) -> None:
        show = sh("echo $PRUN_RANK $WHO")
        programs = [prun.Program(show, n=1, env={"WHO": "a"}), prun.Program(show, n=2)]
        hosts = ["one:2", "two:1"]
        outcome = prun.run(
            programs, hosts=hosts, launcher="fork", env=["WHO=b"], capture_output=True
        )
        self.assertEqual(outcome.stdout, "0 a\n1 b\n2 b\n")
        self.assertEqual([rank.host for rank in outcome.ranks], ["one", "one", "two"])

    def test_failures(self) -> None:
        crash = sh("[ $PRUN_RANK = 1 ] && kill -KILL $$; exec sleep 600")
        with self.assertRaisesRegex(prun.JobError, "rank 1") as caught:
            prun.run(crash, n=2, check=True)
        outcome = pickle.loads(pickle.dumps(caught.exception)).outcome
        self.assertEqual((outcome.returncode, outcome.failure), (137, "rank"))
        self.assertEqual((outcome.failed_rank.rank, outcome.failed_rank.returncode), (1, -9))
        with self.assertLogs("prun", "ERROR") as logs:
            self.assertEqual(prun.run("no-such-program", n=1).returncode, 127)
            self.assertEqual(prun.run(["sleep", 600], n=1, timeout=0.1).failure, "timeout")
        self.assertIn("no-such-program: not found", logs.output[0])
        with self.assertLogs("prun") as logs:
            prun.run("true", n=1, report_bindings=True)
        self.assertIn("rank 0 on ", logs.output[0])

    def test_refusals(self) -> None:
        for kind, words, options in [
            (TypeError, "did you mean 'bind_to'", {"bindto": "core"}),
            (TypeError, "no option 'shell'", {"shell": True}),
            (TypeError, "given as `input`", {"stdin": sys.stdin}),
            (ValueError, 'timeout="soon": expected a time', {"timeout": "soon"}),
            (ValueError, "at least one rank", {"n": 0}),
            (ValueError, "expected a host name", {"hosts": []}),
            (OSError, "Bad file", {"input": 999}),
            (prun.StartError, "slot", {"n": 3, "hosts": "localhost:1"}),
            (prun.StartError, "absent", {"pool": "absent"}),
        ]:
            with self.subTest(options), self.assertRaisesRegex(kind, words):
                prun.run("true", **options)
        self.assertRaisesRegex(ValueError, "command is empty", prun.run, [])

    def test_input(self) -> None:
        data = os.urandom(3 << 20)
        outcome = prun.run("cat", n=2, stdin="all", input=data, capture_output=True)
        self.assertTrue(all(rank.stdout_bytes == data for rank in outcome.ranks))
        Path("input").write_text("from a file\n")
        with open("input") as file:
            outcome = prun.run("cat", n=2, input=file, capture_output=True)
        self.assertEqual([rank.stdout for rank in outcome.ranks], ["from a file\n", ""])
        with prun.Job("cat", n=1, input=prun.PIPE) as job:
            lines = iter(job)
            for word in ("one", "two"):
                job.input.write(f"{word}\n".encode())
                self.assertEqual(next(lines).text, word)

    def test_lines_are_whole_and_the_rest_is_forwarded(self) -> None:
        script = "head -c 3000000 /dev/zero | tr '\\0' x; echo; seq 3; printf end"
        with prun.Job(sh(script), n=2) as job:
            lines = list(job)
        for rank in (0, 1):
            texts = [line.text for line in lines if line.rank == rank]
            self.assertTrue(texts == ["x" * 3_000_000, "1", "2", "3", "end"])
        # A notebook's stream takes only text.
        with contextlib.redirect_stdout(io.StringIO()) as rest, prun.Job(["seq", 4], n=1) as job:
            self.assertEqual(next(iter(job)).text, "1")
        self.assertEqual(rest.getvalue(), "2\n3\n4\n")

    def test_signals_and_exceptions_reach_the_ranks(self) -> None:
        with prun.Job(sh(TRAPS), n=1, capture_output=True) as job:
            self.assertEqual(next(iter(job)).text, "up")
            self.assertRaises(TimeoutError, job.wait, 0.01)
            self.assertRaises(ValueError, job.send_signal, 999)
            if os.fork() == 0:
                job.__exit__(SystemExit, SystemExit(), None)
                del job
                os._exit(0)
            os.wait()
            job.send_signal(signal.SIGUSR1)
        self.assertEqual(job.wait().stdout, "got USR1\n")
        with self.assertRaises(KeyError), prun.Job(sh(TRAPS), n=1, capture_output=True) as job:
            next(iter(job))
            raise KeyError
        self.assertEqual((job.wait().failure, job.wait().stdout), ("stopped", "got TERM\n"))

    def test_ctrl_c_gives_the_grace_period_and_a_second_ends_it(self) -> None:
        stubborn = "sys.argv[1].replace('; exit', '')"
        source = f"import prun, sys; prun.run(['sh', '-c', {stubborn}], n=1, grace=600)"
        with start_script(source) as script:
            self.assertEqual(script.stdout.readline(), "up\n")
            script.send_signal(signal.SIGINT)
            self.assertEqual(script.stdout.readline(), "got INT\n")
            script.send_signal(signal.SIGINT)
            self.assertIn("KeyboardInterrupt", script.stderr.read())
        self.assertEqual(script.returncode, -signal.SIGINT)


class Asyncio(unittest.IsolatedAsyncioTestCase):
    async def test_jobs_run_side_by_side(self) -> None:
        os.mkfifo("meeting")
        reader, _ = await asyncio.gather(
            prun.run_async(["cat", "meeting"], n=1, capture_output=True),
            prun.run_async(sh("echo met >meeting"), n=1, check=True),
        )
        self.assertEqual(reader.stdout, "met\n")

    async def test_cancelling_stops_the_job_and_keeps_its_last_output(self) -> None:
        said: asyncio.Queue[prun.Output] = asyncio.Queue()
        task = asyncio.create_task(prun.run_async(sh(TRAPS), n=1, on_output=said.put_nowait))
        self.assertEqual((await said.get()).text, "up")
        task.cancel()
        with self.assertRaises(asyncio.CancelledError):
            await task
        self.assertEqual(said.get_nowait().text, "got TERM")

    async def test_several_tasks_can_wait_for_one_job(self) -> None:
        async with prun.Job("cat", n=1, input=prun.PIPE) as job:
            tasks = [asyncio.create_task(job.wait_async()) for _ in range(3)]
            await asyncio.sleep(0)
            tasks.pop().cancel()
            await asyncio.sleep(0)
            job.input.close()
            outcomes = await asyncio.wait_for(asyncio.gather(*tasks), 120)
        self.assertEqual([outcome.returncode for outcome in outcomes], [0, 0])

    async def test_a_flood_of_output_does_not_starve_the_loop(self) -> None:
        with self.assertRaises(TimeoutError):
            await asyncio.wait_for(prun.run_async("yes", n=1, on_output=lambda _: None), 0.2)


@dataclass
class Sum:
    host: str
    total: int


class Picky(Exception):
    def __init__(self, *, reason: str) -> None:
        super().__init__(reason)


def add_ranks(extra: int) -> Sum:
    team = prun.world()
    total = array.array("q", [team.rank + extra])
    team.allreduce(total)
    return Sum(os.uname().nodename, total[0])


def noisy_echo(data: bytes) -> bytes:
    print("no newline\0", end="")
    return data


def fail_on_rank_1(how: str) -> None:
    team = prun.world()
    if team.rank == 1:
        if how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        raise Picky(reason="hm") if how == "picky" else KeyError(how)
    team.barrier()


class Executors(unittest.TestCase):
    """These need the hosts n1 and n2."""

    @classmethod
    def setUpClass(cls) -> None:
        cls.pool = cls.enterClassContext(prun.Pool(hosts=["n1:1", "n2:1"], nolocal=True))

    def test_functions_run_on_several_ranks(self) -> None:
        with prun.Executor(self.pool, n=2) as executor:
            self.assertEqual([it.total for it in executor.map(add_ranks, range(3))], [1, 3, 5])
            everyone = executor.submit_all(add_ranks, extra=1).result()
        self.assertEqual(everyone, [Sum("n1", 3), Sum("n2", 3)])
        self.assertRaisesRegex(RuntimeError, "after shutdown", executor.submit, abs, 1)

    def test_the_options_of_commands_leave_functions_alone(self) -> None:
        with prun.Executor(self.pool, capture_output=True, check=True) as executor:
            self.assertIsInstance(executor.submit(int, "x").exception(), ValueError)
            self.assertEqual(executor.submit(abs, -1).result(), 1)

    def test_a_callback_that_would_wait_for_itself_is_refused(self) -> None:
        with self.assertLogs("concurrent.futures") as logs, prun.Executor(self.pool) as executor:
            future = executor.submit_command(sh("until [ -e added ]; do sleep 0.01; done"))
            future.add_done_callback(lambda _: executor.shutdown())
            Path("added").touch()
        self.assertIn("pass wait=False", logs.output[0])

    def test_a_large_result_is_kept_apart_from_the_output(self) -> None:
        data = os.urandom(2 << 20)
        with contextlib.redirect_stdout(io.StringIO()) as said:
            for ranks in (1, 2):
                with prun.Executor(self.pool.name, n=ranks) as executor:
                    self.assertTrue(executor.submit(noisy_echo, data).result() == data)
        # Two ranks' unfinished lines may mix.
        self.assertCountEqual(said.getvalue(), "no newline\0" * 3)

    def test_a_failure_gives_its_cause(self) -> None:
        with prun.Executor(self.pool, n=2) as executor:
            error = executor.submit(fail_on_rank_1, "key").exception()
            self.assertEqual(repr(error), "KeyError('key')")
            self.assertRegex(str(error.__cause__), "(?s)^rank 1 on n2.*in fail_on_rank_1")
            error = executor.submit(fail_on_rank_1, "picky").exception()
            self.assertEqual(repr(error), "RuntimeError('Picky: hm')")
            error = executor.submit(fail_on_rank_1, "crash").exception()
            self.assertEqual(error.outcome.ranks[1].returncode, -9)
            self.assertIn("exited before", str(executor.submit(os._exit, 0).exception()))
            self.assertIsInstance(executor.submit(next, iter([])).exception(), StopIteration)
            self.assertIsInstance(executor.submit_command("true", n=3).exception(), prun.StartError)

    def test_commands_fill_the_pool_and_the_rest_can_be_cancelled(self) -> None:
        wait = sh("touch started-$(hostname); until [ -e go ]; do sleep 0.01; done; echo $TASK")
        with prun.Executor(self.pool, capture_output=True) as executor:
            futures = [executor.submit_command(wait, env={"TASK": task}) for task in range(4)]
            until(lambda: Path("started-n1").exists() and Path("started-n2").exists())
            self.assertEqual([futures[1].cancel(), futures[2].cancel()], [False, True])
            Path("go").touch()
            done = [it.result().stdout for it in as_completed(futures) if not it.cancelled()]
        self.assertEqual(sorted(done), ["0\n", "1\n", "3\n"])

    def test_ctrl_c_stops_the_calls_and_a_kill_leaves_no_pool(self) -> None:
        submit = "[e.submit_command(['sh', '-c', sys.argv[1]]) for _ in range(9)][0].result()"
        for use, ending in [
            (f"with prun.Executor(max_workers=1) as e: {submit}", signal.SIGINT),
            (f"e = prun.Executor(max_workers=1); {submit}", signal.SIGINT),
            (f"e = prun.Executor(max_workers=1); {submit}", signal.SIGKILL),
        ]:
            with self.subTest(use), start_script(f"import prun, sys\n{use}") as script:
                self.assertEqual(script.stdout.readline(), "up\n")
                script.send_signal(ending)
                self.assertEqual(script.stdout.read(), "got TERM\n" * (ending == signal.SIGINT))
            self.assertEqual(script.returncode, -ending)
        status = ["prunctl", "pool", "status", "--all", "--json"]
        until(lambda: subprocess.run(status, capture_output=True).stdout.count(b"python-") == 1)

    def test_a_script_ends_its_calls_and_an_unguarded_one_is_told(self) -> None:
        call = f"prun.Executor({self.pool.name!r}).submit"
        with start_script(f"import prun\n{call}(print, 'late')") as script:
            self.assertEqual(script.communicate(), ("late\n", ""))
        with start_script(f"import prun\ndef f(): pass\n{call}(f).result()") as script:
            self.assertIn('under `if __name__ == "__main__":`', script.communicate()[1])
        typed = f"import prun\ndef f(): pass\n{call}(f).result()"
        done = subprocess.run([sys.executable, "-c", typed], capture_output=True, text=True)
        self.assertIn("f was defined interactively", done.stderr)

    def test_a_pool_that_cannot_start_says_why(self) -> None:
        with self.assertRaisesRegex(prun.StartError, "n1"):
            prun.Pool(hosts="n1", ssh=["false"])


if __name__ == "__main__":
    unittest.main()
