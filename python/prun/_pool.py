"""A pool that lasts as long as this process needs it."""

import atexit
import contextlib
import json
import logging
import os
import subprocess
from typing import Any, Self

from prun import _installation, _task
from prun._errors import Error, StartError
from prun._options import Option, settings_of

# Stops the pool at a line of input, and also when the input ends because this process was killed.
_WATCHDOG = 'read -r _; exec "$0" pool stop --name "$1"'


class Pool:
    """Starts a pool: a daemon on each host, through which jobs start without a login or `srun`.

    The options are those of `prunctl pool start`, such as `hosts`, `hostfile` and `ssh`. Without
    hosts the pool is the scheduler's allocation, or else this host. Jobs in a pool never share a
    core, and wait while it is full. It ends with its `with` block, or else with this process.
    """

    name: str
    """The name by which `prun --pool-name` and `prunctl pool status --name` find it."""

    def __init__(self, **options: Option) -> None:
        _task.refuse_while_importing_main()
        words = [f"--{key.replace('_', '-')}" for key, value in options.items() if value is True]
        valued = {key: value for key, value in options.items() if not isinstance(value, bool)}
        words += [f"--{name}={value}" for name, value in settings_of(valued)]
        self._owner = os.getpid()
        self.name = f"python-{self._owner}-{os.urandom(4).hex()}"
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, _installation.command("prunctl"), self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        atexit.register(self.stop)
        try:
            _prunctl("start", self.name, *words)
        except BaseException:
            with contextlib.suppress(Error):
                self.stop()
            raise

    def status(self) -> dict[str, Any]:
        """The pool's hosts and jobs, as `prunctl pool status --json` gives them."""
        return status_of(self.name)

    def stop(self) -> None:
        """Ends the pool and its jobs, and waits until they are gone."""
        if self._owner != os.getpid() or self._watchdog.returncode is not None:
            return
        atexit.unregister(self.stop)
        _, said = self._watchdog.communicate("\n")
        if self._watchdog.returncode != 0:
            raise Error(said.removeprefix("prunctl: ").rstrip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def status_of(name: str) -> dict[str, Any]:
    return _prunctl("status", name)


def _prunctl(verb: str, name: str, *words: str) -> dict[str, Any]:
    done = subprocess.run(
        [_installation.command("prunctl"), "pool", verb, "--json", f"--name={name}", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    said = done.stderr.rstrip()
    if done.returncode != 0:
        raise StartError(said.removeprefix("prunctl: "), done.returncode)
    if said:
        logging.getLogger("prun").warning("%s", said)
    pool: dict[str, Any] = json.loads(done.stdout)["pools"][0]
    return pool
