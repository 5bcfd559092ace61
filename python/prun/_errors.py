"""The package's exceptions. Each keeps all its arguments in `args`, so that it can be pickled."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from prun._outcome import Outcome


class Error(Exception):
    """The base of prun's own exceptions."""

    __module__ = "prun"

    def __str__(self) -> str:
        return str(self.args[0])


class StartError(Error):
    """A job or a pool could not be started. `status` is what the command would exit with."""

    __module__ = "prun"

    def __init__(self, report: str, status: int) -> None:
        super().__init__(report, status)
        self.status = status


class JobError(Error):
    """A job has failed."""

    __module__ = "prun"

    def __init__(self, outcome: "Outcome") -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.report


class CollectiveError(Error):
    """A collective has failed, and so will every later one of its team.

    `kind` is "member_lost", "timeout", "mismatch", "setting", "device" or "other". `ranks` are the
    members that are lost, absent or in disagreement.
    """

    __module__ = "prun"

    def __init__(self, message: str, kind: str, ranks: list[int]) -> None:
        super().__init__(message, kind, ranks)
        self.kind = kind
        self.ranks = ranks
