"""How a group's ranks exchange their addresses through PyTorch's store.

Anybody who can reach the store can read and write it, and the addresses hold the secret of the
group's connections. So all that goes into it is sealed with a key that only the user's ranks have.

A store may also outlive a group, and hold what an earlier one of the same name has left. So rank 0
opens a session with a random name, the others make their offers in that, and rank 0 answers with
all addresses. A rank knows the answer that is meant for it by its own offer's fingerprint.
"""

import hashlib
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from prun._native import seal, unseal
from prun.torch import _keys

SESSION = "prun/session"
FINGERPRINT = 8
LONGEST_PAUSE = 0.1


def _fingerprint(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:FINGERPRINT]


def _ranks(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:16])) + (" and more" if len(ranks) > 16 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def _no_common_key(ranks: str) -> Exception:
    error: Exception = dist.DistBackendError(
        f"{ranks} cannot join the prun group, for lack of a key in common with rank 0. All ranks "
        f"must belong to one user. Where the hosts do not share {_keys.key_file()}, copy that "
        f"file to all of them, or give all ranks the same secret in {_keys.VARIABLE}"
    )
    return error


class Rendezvous:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout

    def allgather(self, own: bytes) -> bytes:
        """All ranks' `own`, which are of one length, in rank order."""
        if self._size == 1:
            return own
        keys = _keys.keys()
        return self._lead(own, keys) if self._rank == 0 else self._follow(own, keys)

    def _late(self, ranks: list[int]) -> Exception:
        limit = f"{self._timeout.total_seconds():g} s"
        error: Exception = dist.DistStoreError(
            f"{_ranks(ranks)} did not join the prun group within its timeout of {limit}"
        )
        return error

    def _lead(self, own: bytes, keys: list[bytes]) -> bytes:
        store, session = self._store, f"prun/{secrets.token_hex(16)}"
        store.set(SESSION, session)
        names = {rank: f"{session}/offer/{rank}" for rank in range(1, self._size)}
        try:
            store.wait(list(names.values()), self._timeout)
        except RuntimeError:
            if absent := [rank for rank, name in names.items() if not store.check([name])]:
                raise self._late(absent) from None
        offers = store.multi_get(list(names.values()))
        addresses, used, refused = [own], set(), []
        for (rank, name), offer in zip(names.items(), offers, strict=True):
            seals = offer.split(b" ")
            opened = ((key, _open(key, name, sealed)) for key in keys for sealed in seals)
            key, address = next((it for it in opened if it[1] is not None), (b"", None))
            if address is None:
                refused.append(rank)
            else:
                addresses.append(address)
                used.add(key)
        everything = b"".join(addresses)
        for key in [] if refused else used:
            name = f"{session}/answer/{_fingerprint(key).hex()}"
            store.set(name, seal(key, name.encode(), everything))
        store.set(f"{session}/refused", _ranks(refused) if refused else "")
        store.set(f"{session}/read", b"".join(map(_fingerprint, [b"", *offers])))
        if refused:
            raise _no_common_key(_ranks(refused))
        return everything

    def _follow(self, own: bytes, keys: list[bytes]) -> bytes:
        store, session = self._store, self._offer(own, keys)
        for key in keys:
            name = f"{session}/answer/{_fingerprint(key).hex()}"
            if store.check([name]) and (everything := unseal(key, name.encode(), store.get(name))):
                return everything
        refused = store.get(f"{session}/refused").decode(errors="replace")
        raise _no_common_key(refused[:200] or f"rank {self._rank}")

    def _offer(self, own: bytes, keys: list[bytes]) -> str:
        """Makes an offer in each session that appears, and gives the one in which it was read."""
        store, begun = self._store, time.monotonic()
        session, offer, is_stale = "", b"", True
        while (waited := time.monotonic() - begun) < self._timeout.total_seconds():
            latest = store.get(SESSION).decode(errors="replace") if store.check([SESSION]) else ""
            if latest != session:
                session, name, is_stale = latest, f"{latest}/offer/{self._rank}", False
                offer = b" ".join(seal(key, name.encode(), own).hex().encode() for key in keys)
                store.set(name, offer)
            if not is_stale and store.check([f"{session}/read"]):
                read = store.get(f"{session}/read")[self._rank * FINGERPRINT :]
                if read.startswith(_fingerprint(offer)):
                    return session
                is_stale = True
            time.sleep(min(0.0002 + waited / 8, LONGEST_PAUSE))
        offered = (f"{session}/offer/{rank}" for rank in range(1, self._size))
        absent = [rank for rank, name in enumerate(offered, 1) if not store.check([name])]
        raise self._late([0] if is_stale else absent or [0])


def _open(key: bytes, name: str, sealed: bytes) -> bytes | None:
    try:
        return unseal(key, name.encode(), bytes.fromhex(sealed.decode()))
    except ValueError:
        return None
