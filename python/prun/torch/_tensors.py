"""Tensors as the runs of memory that the collectives take."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from prun.torch._work import Finish

# An address or an offset, and a length.
Span = tuple[int, int]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided

_ARITHMETIC = ("SUM", "AVG", "PRODUCT")
_ORDERED = (*_ARITHMETIC, "MIN", "MAX")
_INTEGRAL = (*_ORDERED, "BAND", "BOR", "BXOR")
_OPERATIONS = {
    **dict.fromkeys(["complex64", "complex128"], _ARITHMETIC),
    **dict.fromkeys(["float16", "bfloat16", "float32", "float64"], _ORDERED),
    **{f"{sign}int{bits}": _INTEGRAL for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# Their means are sums that are then divided, as Gloo's are. The collectives' own mean would move
# two to four times the bytes, to guard against an overflow that these types hardly meet.
_DIVIDED = ("float32", "float64", "complex64", "complex128")
_BOOLEAN = {"SUM": "MAX", "PRODUCT": "MIN"} | {name: name for name in _INTEGRAL[3:]}


def _number(name: str) -> int:
    """A ReduceOp's hash is its number, and is had in half the time of `op.op.value`."""
    return hash(dist.ReduceOp(getattr(dist.ReduceOp, name)))


# By dtype and number of the ReduceOp: the engine's dtype and operation, and whether to divide.
REDUCTIONS = {
    (getattr(torch, dtype), _number(op)): (
        (dtype, "SUM", True) if op == "AVG" and dtype in _DIVIDED else (dtype, op, False)
    )
    for dtype, operations in _OPERATIONS.items()
    for op in operations
} | {(torch.bool, _number(op)): ("uint8", used, False) for op, used in _BOOLEAN.items()}


def reduction(dtype: torch.dtype, op: dist.ReduceOp) -> tuple[str, str, bool]:
    found = REDUCTIONS.get((dtype, hash(op)))
    if found is None:
        raise dist.DistBackendError(f"ReduceOp.{op.op.name} cannot be used on tensors of {dtype}")
    return found


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are the bytes from its address on."""
    return bool(
        type(tensor) in _PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def span(tensor: Tensor) -> Span:
    address, length = tensor.data_ptr(), tensor.nbytes
    if length and not address:
        raise dist.DistBackendError("this tensor has no memory, since its storage was freed")
    return address, length


def blocks(tensors: Sequence[Tensor]) -> tuple[Span, list[Span]]:
    """Plain tensors as blocks of one run of memory, whose gaps are never touched."""
    spans = [span(tensor) for tensor in tensors]
    start = min((at for at, length in spans if length), default=0)
    end = max((at + length for at, length in spans if length), default=0)
    return (start, end - start), [(at - start if length else 0, length) for at, length in spans]


@contextmanager
def writing(tensor: Tensor) -> Iterator[None]:
    """Lets any thread write to the tensor, unseen by autograd."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        yield


def _dense(tensor: Tensor) -> Tensor:
    """The tensor that holds the values, if a collective can take them."""
    if hasattr(tensor, "trigger_wait"):
        # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu:
        raise dist.DistBackendError(
            f"the prun backend takes CPU tensors, and this one is on {tensor.device}; "
            'give each device its backend, as in "cpu:prun,cuda:nccl"'
        )
    if tensor.layout is not _STRIDED:
        raise dist.DistBackendError(
            f"this call takes dense tensors, and this one has the layout {tensor.layout}"
        )
    if tensor.numel() and not tensor.data_ptr():
        raise dist.DistBackendError(f"this {type(tensor).__name__} has no memory of its own")
    return tensor.detach().as_subclass(Tensor)


def join(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of their values, end to end."""
    # Autocast refuses to join tensors of the 16-bit type that is not its own.
    with torch.autocast("cpu", enabled=False):
        return torch.cat([_dense(tensor).reshape(-1) for tensor in tensors])


def _overlap(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether an output shares memory with any other of these plain tensors."""
    spans = [(*span(it), True) for it in outputs] + [(*span(it), False) for it in inputs]
    written_to = used_to = 0
    for start, length, is_output in sorted(spans):
        if length and start < (used_to if is_output else written_to):
            return True
        used_to = max(used_to, start + length)
        written_to = max(written_to, start + length) if is_output else written_to
    return False


class Staging:
    """Gives one call plain tensors, and copies the results of those that stand in for others."""

    __slots__ = ("_copies", "_divided", "_inputs", "_outputs")

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._divided: tuple[Tensor, int] | None = None

    def read(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            tensor = _dense(tensor).resolve_conj().resolve_neg().contiguous()
        self._inputs.append(tensor)
        return tensor

    def update(self, tensor: Tensor) -> Tensor:
        """For a tensor that is read and written."""
        if is_plain(tensor):
            return self.read(tensor)
        tensor = _dense(tensor)
        plain = self.read(tensor)
        if not is_plain(tensor):
            self._copies.append((tensor, plain))
        return plain

    def update_joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """As `update`, for tensors of one dtype that travel as one."""
        tensors = [_dense(tensor) for tensor in tensors]
        joined = self.read(join(tensors))
        parts = joined.split([tensor.numel() for tensor in tensors])
        self._copies += [(it, part.view(it.shape)) for it, part in zip(tensors, parts, strict=True)]
        return joined

    def write(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For the call's outputs, once all its inputs have been read."""
        tensors = [tensor if is_plain(tensor) else _dense(tensor) for tensor in tensors]
        are_apart = not _overlap([it for it in tensors if is_plain(it)], self._inputs)
        for tensor in tensors:
            if are_apart and is_plain(tensor):
                self._outputs.append(tensor)
            else:
                self._outputs.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
                self._copies.append((tensor, self._outputs[-1]))
        return self._outputs

    def owners(self) -> object:
        """What a call in flight must keep, even if a tensor is given other memory meanwhile."""
        return self, [tensor.untyped_storage() for tensor in (*self._inputs, *self._outputs)]

    def divide(self, plain: Tensor, divisor: int) -> None:
        self._divided = plain, divisor

    def finish(self) -> Finish | None:
        """What is left to do when the call has ended."""
        return self._finish if self._copies or self._divided else None

    def _finish(self) -> None:
        if self._divided:
            with writing(self._divided[0]):
                self._divided[0].div_(self._divided[1])
        for tensor, result in self._copies:
            with writing(tensor):
                tensor.copy_(result)
