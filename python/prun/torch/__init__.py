"""A `torch.distributed` backend for CPU tensors: `init_process_group("prun")`.

Importing this module registers it. So does `import torch`, through an entry point, which is why
nothing more than the name is set up before a program asks for the backend.
"""

import sys

__all__ = ["register"]

_NAME = "prun"


def _create(options: object, _backend_options: object) -> object:
    import torch

    if not hasattr(torch._C._distributed_c10d.AllreduceOptions, "asyncOp"):
        raise RuntimeError(
            f"PyTorch {torch.__version__} is too old for the prun backend; install 2.10"
        )
    from prun.torch._creation import create

    return create(options, sys._getframe(1).f_locals)


class _RegisteredOnUse:
    """Stands in for `Backend.PRUN`, which PyTorch reads whenever it meets the backend's name.

    Once any backend is registered, PyTorch leaves groups such as "cpu:gloo" without a default
    backend, and warns of that. Programs that do not use prun are spared this.
    """

    def __get__(self, _instance: object, _owner: type) -> str:
        from torch.distributed import Backend

        # Registering sets it again, and older releases refuse a name that exists.
        del Backend.PRUN
        Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu"])
        return _NAME


def register() -> None:
    """Makes "prun" a backend of `torch.distributed`. Calling it again does nothing."""
    # This import may call the entry point, which is this function.
    import torch.distributed as dist

    if dist.is_available() and _NAME not in dist.Backend.backend_list:
        dist.Backend.backend_list.append(_NAME)
        dist.Backend.backend_capability[_NAME] = ["cpu"]
        dist.Backend.PRUN = _RegisteredOnUse()


register()
