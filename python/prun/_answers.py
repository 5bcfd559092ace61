"""The executor's side of a call: takes the ranks' answers out of their output. See `_task`."""

import binascii
import io
import os
import pickle
import signal
from dataclasses import replace
from typing import Any

from prun._errors import CollectiveError, Error, JobError
from prun._outcome import Outcome
from prun._output import Output, forward
from prun._task import MAIN_ALIAS


class RankTraceback(Exception):
    """Shows where a rank raised the exception of which this is the cause."""


class _AnswerUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:  # noqa: ANN401
        return super().find_class("__main__" if module == MAIN_ALIAS else module, name)


class Answers:
    """Keeps the answers of one call's ranks, and forwards their other output."""

    def __init__(self) -> None:
        self.marker = b"\0" + os.urandom(16).hex().encode()
        # Output that is, or may turn out to be, the start of a marked line.
        self._held: dict[int, bytes] = {}
        self._parts: dict[int, list[bytes]] = {}
        self._whole: dict[int, bytes] = {}

    def add(self, output: Output) -> None:
        if output.stream != "stdout" or output.job != 0:
            return forward(output)
        rank = output.rank
        plain, *marked = (self._held.pop(rank, b"") + output.data).split(self.marker)
        others = [plain]
        for piece in marked:
            line, newline, rest = piece.partition(b"\n")
            others.append(rest)
            if not newline:
                self._held[rank] = self.marker + line
            elif part := binascii.a2b_base64(line):
                self._parts.setdefault(rank, []).append(part)
            else:
                self._whole[rank] = b"".join(self._parts.pop(rank, []))
        before, nul, after = others[-1].rpartition(b"\0")
        if nul and self.marker.startswith(nul + after):
            others[-1], self._held[rank] = before, nul + after
        if data := b"".join(others):
            forward(replace(output, data=data))

    def values(self, outcome: Outcome, count: int | None) -> list[Any]:
        """What the first `count` ranks returned, or all. Raises what made the call fail."""
        for rank, held in self._held.items():
            if not held.startswith(self.marker):
                forward(Output(rank, "stdout", held))
        answers = {
            rank: _AnswerUnpickler(io.BytesIO(data)).load() for rank, data in self._whole.items()
        }
        if outcome.failure:
            raise _cause(outcome, answers)
        ranks = [result.rank for result in outcome.ranks if result.job == 0][:count]
        if silent := [rank for rank in ranks if rank not in answers]:
            raise Error(f"rank {silent[0]} exited before its function had returned")
        return [answers[rank][0] for rank in ranks]


def _cause(outcome: Outcome, answers: dict[int, tuple[Any, str | None]]) -> BaseException:
    """The first exception that is not just the echo of another rank's end."""
    raised = [rank for rank, (_, traceback) in answers.items() if traceback is not None]
    # Any other end, such as a crash or a timeout, is the cause of the exceptions that follow it.
    if not outcome.failed_rank or outcome.failed_rank.rank not in raised:
        return JobError(outcome)
    rank = min(raised, key=lambda rank: isinstance(answers[rank][0], CollectiveError))
    error: BaseException = answers[rank][0]
    # The word of a crash on another host may come after that of its echo.
    silent = [result for result in outcome.ranks if result.rank not in raised]
    if isinstance(error, CollectiveError) and any(
        result.returncode not in (0, -signal.SIGTERM) for result in silent
    ):
        return JobError(outcome)
    place = f"rank {rank} on {outcome.ranks[rank].host}"
    error.__cause__ = RankTraceback(f"{place}\n{answers[rank][1]}".rstrip())
    return error
