"""Keeping what was compiled, under a key that is the expression itself.

The key is never the penalty object, so an edited closure cannot meet a stale entry.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from numbers import Number
from typing import Any, TypeVar

import cvxpy as cp
import numpy as np
from scipy import sparse

from pqr_cvx.model import atoms

KEEP_ITEMS = 96
KEEP_ENTRIES = 3_000_000  # matrix entries, over all that is kept but the newest three items
# cvxpy numbers its objects from one global counter and keeps global state while it compiles.
LOCK = threading.RLock()

T = TypeVar("T")
_kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()


def kept(key: Hashable, make: Callable[[], T], entries: Callable[[T], int]) -> T:
    """What ``make`` gave for this key, if that was recently, or else what it gives now."""
    with LOCK:
        found = _kept.get(key)
        if found is not None:
            _kept.move_to_end(key)
            return found[0]
        item = make()
        _kept[key] = item, entries(item)
        while len(_kept) > KEEP_ITEMS or (
            len(_kept) > 3 and sum(size for _, size in _kept.values()) > KEEP_ENTRIES
        ):
            _kept.popitem(last=False)
        return item


def fingerprint(node: Any, seen: dict[int, cp.Variable]) -> Any:
    """A key that two expressions share only if they compile to the same matrices.

    ``seen`` gathers the variables by id, in their order of appearance.
    """
    if isinstance(node, list | tuple):
        return tuple([fingerprint(item, seen) for item in node])
    if node is None or isinstance(node, str | slice | Number | np.generic):
        return repr(node)
    if isinstance(node, np.ndarray):
        return node.shape, node.dtype.str, hashlib.sha1(node.tobytes()).digest()
    if isinstance(node, cp.Variable):
        if node.id in seen:
            return list(seen).index(node.id)
        seen[node.id] = node
        stated = [item for item in node.attributes.items() if item[1] is not False]
        return node.shape, fingerprint(stated, seen)
    if isinstance(node, cp.Constant | cp.Parameter):
        return fingerprint(node.value, seen)
    if isinstance(node, cp.Expression | cp.Constraint):
        return type(node), node.shape, fingerprint([node.args, atoms.settings(node)], seen)
    if sparse.issparse(node):
        csr = node.tocsr()
        return "sparse", csr.shape, fingerprint([csr.data, csr.indices, csr.indptr], seen)
    return object()  # an unknown kind of data equals nothing, so it is compiled afresh
