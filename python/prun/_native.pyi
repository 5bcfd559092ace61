from collections.abc import Callable, Sequence
from typing import Self, final

__version__: str

@final
class GroupEngine:
    def __new__(
        cls,
        rank: int,
        size: int,
        allgather: Callable[[bytes], bytes],
        settings: Sequence[tuple[str, str]],
        failure: type[Exception],
    ) -> Self: ...
    def collective(
        self,
        kind: str,
        dtype: str,
        op: str,
        root: int,
        input: tuple[int, int] | None,
        output: tuple[int, int],
        owners: object,
        timeout: float,
        blocks: bool,
        sent: Sequence[tuple[int, int]] = ...,
        received: Sequence[tuple[int, int]] = ...,
        /,
    ) -> GroupCall | None: ...
    def send(
        self, to: int, tag: int, bytes: tuple[int, int], owners: object, timeout: float, /
    ) -> GroupCall: ...
    def recv(
        self,
        source: int | None,
        tag: int,
        bytes: tuple[int, int],
        owners: object,
        timeout: float,
        /,
    ) -> GroupCall: ...
    def close(self, grace: float) -> None: ...

@final
class GroupCall:
    def is_done(self) -> bool: ...
    def source(self) -> int | None: ...
    def wait(self, limit: float | None = None, drives: bool = True) -> bool: ...

def seal(key: bytes, context: bytes, text: bytes) -> bytes: ...
def unseal(key: bytes, context: bytes, sealed: bytes) -> bytes | None: ...
