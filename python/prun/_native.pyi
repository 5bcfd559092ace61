import os
from collections import deque
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Generic, Literal, Protocol, Self, TypeAlias, TypeVar, final, overload

from typing_extensions import Buffer, disjoint_base

from prun._outcome import Failure
from prun._output import Stream

__version__: str

class _DLPack(Protocol):
    def __dlpack__(self) -> object: ...

_Array: TypeAlias = Buffer | _DLPack
_Counts: TypeAlias = Sequence[int]
_Op: TypeAlias = Literal[
    "sum",
    "product",
    "min",
    "max",
    "average",
    "logical_and",
    "logical_or",
    "logical_xor",
    "bit_and",
    "bit_or",
    "bit_xor",
    "minloc",
    "maxloc",
]
_R_co = TypeVar("_R_co", covariant=True)

@final
class Request:
    def wait(self) -> None: ...
    def test(self) -> bool: ...

@disjoint_base
class Collectives(Generic[_R_co]):
    def __class_getitem__(cls, key: object) -> GenericAlias: ...
    def barrier(self) -> _R_co: ...
    def bcast(self, data: _Array, *, root: int = 0) -> _R_co: ...
    def reduce(
        self, data: _Array, output: _Array | None = None, *, op: _Op = "sum", root: int = 0
    ) -> _R_co: ...
    def allreduce(
        self, data: _Array, output: _Array | None = None, *, op: _Op = "sum"
    ) -> _R_co: ...
    def gather(self, data: _Array, output: _Array | None, *, root: int = 0) -> _R_co: ...
    def gatherv(
        self,
        data: _Array,
        output: _Array | None,
        counts: _Counts | None,
        *,
        offsets: _Counts | None = None,
        root: int = 0,
    ) -> _R_co: ...
    def scatter(self, data: _Array | None, output: _Array, *, root: int = 0) -> _R_co: ...
    def scatterv(
        self,
        data: _Array | None,
        output: _Array,
        counts: _Counts | None,
        *,
        offsets: _Counts | None = None,
        root: int = 0,
    ) -> _R_co: ...
    def allgather(self, data: _Array, output: _Array) -> _R_co: ...
    def allgatherv(
        self, data: _Array, output: _Array, counts: _Counts, *, offsets: _Counts | None = None
    ) -> _R_co: ...
    def alltoall(self, data: _Array, output: _Array | None = None) -> _R_co: ...
    def alltoallv(
        self,
        data: _Array,
        output: _Array,
        counts: _Counts,
        output_counts: _Counts,
        *,
        offsets: _Counts | None = None,
        output_offsets: _Counts | None = None,
    ) -> _R_co: ...
    def reduce_scatter(self, data: _Array, output: _Array, *, op: _Op = "sum") -> _R_co: ...
    def reduce_scatterv(
        self,
        data: _Array,
        output: _Array,
        counts: _Counts,
        *,
        offsets: _Counts | None = None,
        op: _Op = "sum",
    ) -> _R_co: ...
    def scan(self, data: _Array, output: _Array | None = None, *, op: _Op = "sum") -> _R_co: ...
    def exscan(self, data: _Array, output: _Array | None = None, *, op: _Op = "sum") -> _R_co: ...

@final
class Team(Collectives[None]):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nonblocking(self) -> Collectives[Request]: ...
    @overload
    def split(self, colour: int, /, key: int = 0) -> Team: ...
    @overload
    def split(self, colour: int | None, /, key: int = 0) -> Team | None: ...
    def subset(self, ranks: Sequence[int]) -> Team: ...

def world() -> Team: ...
def join(rank: int, size: int, allgather: Callable[[bytes], Sequence[bytes]]) -> Team: ...
def leave() -> None: ...

_Event: TypeAlias = tuple[int, Stream, bytes, int] | str
_UsageFields: TypeAlias = tuple[float, float, float, float, int]
_RankFields: TypeAlias = tuple[int, str, int | None, int, _UsageFields | None]
_OutcomeFields: TypeAlias = tuple[int, Failure | None, str, int | None, list[_RankFields]]

@final
class RunningJob:
    def __new__(
        cls,
        commands: Sequence[Sequence[str]],
        options: Sequence[tuple[int | None, str, str]],
        input: bytes | int | None,
        agent: os.PathLike[str],
    ) -> Self: ...
    @property
    def descriptor(self) -> int: ...
    def take_into(self, queue: deque[_Event]) -> bool: ...
    def outcome(self) -> _OutcomeFields | None: ...
    def signal(self, signal: int, stop: bool) -> None: ...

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
