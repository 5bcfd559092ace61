"""The rank's side of an executor's call, and the format in which both sides speak.

The call comes in on standard input. The answer goes out on standard output, the one channel that
needs no shared file system. It is cut into lines that start with a random marker, each short enough
to be written whole, so the function's own output may come between them. Every call pays for this
module's imports, so it has few.
"""

import binascii
import io
import os
import pickle
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The launching script's search path comes first, since it may be what leads to this package.
BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    " from prun._task import serve; serve()"
)
# The name under which multiprocessing imports a script, so that its main block does not run.
MAIN_ALIAS = "__mp_main__"
# With the marker, and in base64, this stays below PIPE_BUF.
_LINE_BYTES = 3000

_is_importing_main = False


def refuse_while_importing_main() -> None:
    """Without this, each rank of an unguarded script would start the script's jobs again."""
    if _is_importing_main:
        raise RuntimeError(
            "a rank has imported the script to find its function, and the script starts jobs;"
            ' put that part under `if __name__ == "__main__":`'
        )


def encode(
    call: object, marker: bytes, answers_on_all_ranks: bool, dumps: Callable[[object], bytes]
) -> bytes:
    """The input for `BOOTSTRAP`. `call` is the function, its arguments and its keywords."""
    main, origin = sys.modules["__main__"], {}
    if spec := getattr(main, "__spec__", None):
        origin["init_main_from_name"] = spec.name
    elif os.path.isfile(path := getattr(main, "__file__", "")):
        origin["init_main_from_path"] = os.path.abspath(path)
    header = (marker, answers_on_all_ranks, sys.argv, origin)
    search_path = [os.path.abspath(folder) for folder in sys.path]
    return b"".join(map(pickle.dumps, [search_path, header, (pickle.dumps(dumps), dumps(call))]))


class _CallUnpickler(pickle.Unpickler):
    """Imports the launching script if the call needs something that is defined there."""

    def __init__(self, data: bytes, origin: dict[str, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._origin = origin

    def find_class(self, module: str, name: str) -> "Any":  # noqa: ANN401
        global _is_importing_main
        if module == "__main__" and not self._origin:
            raise pickle.UnpicklingError(
                f"{name} was defined interactively, where the ranks cannot import it; move it to"
                " a module, or give the executor `dumps=cloudpickle.dumps`"
            )
        if module == "__main__":
            from multiprocessing.spawn import prepare

            _is_importing_main = True
            prepare(self._origin)
            _is_importing_main = False
        return super().find_class(module, name)


def serve() -> None:
    """Runs the call, and sends `(value, None)` or `(exception, traceback)`."""
    marker, answers_on_all_ranks, sys.argv, origin = pickle.load(sys.stdin.buffer)
    pickled_dumps, call = pickle.load(sys.stdin.buffer)
    answers = answers_on_all_ranks or os.environ["PRUN_RANK"] == "0"
    # The function may redirect the stream.
    channel, dumps = os.dup(1), pickle.dumps
    try:
        dumps = _CallUnpickler(pickled_dumps, origin).load()
        function, args, kwargs = _CallUnpickler(call, origin).load()
        value = function(*args, **kwargs)
        if answers:
            _send(channel, marker, dumps((value, None)))
    except BaseException as error:
        _send(channel, marker, _pickle_exception(error, dumps))
        sys.exit(1)


def _pickle_exception(error: BaseException, dumps: Callable[[object], bytes]) -> bytes:
    import traceback

    text = "".join(traceback.format_exception(error))
    try:
        data = dumps((error, text))
        # Many classes of exception can be pickled, but not made again from their arguments.
        pickle.loads(data)
    except Exception:
        return pickle.dumps((RuntimeError(f"{type(error).__qualname__}: {error}"), text))
    return data


def _send(channel: int, marker: bytes, data: bytes) -> None:
    """Writes the data, and then an empty line to show that it is whole."""
    for start in range(0, len(data), _LINE_BYTES):
        os.write(channel, marker + binascii.b2a_base64(data[start : start + _LINE_BYTES]))
    os.write(channel, marker + b"\n")
