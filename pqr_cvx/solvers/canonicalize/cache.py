"""A least-recently-used cache of compiled forms, keyed by the content of the expressions.

The key is never the penalty object, so an edited closure or a changed ``cp.Parameter`` cannot meet
a stale entry.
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

from pqr_cvx.model import cvxpy_internals as internals

# The limits trade memory against compiling again.
MAX_ITEMS = 96
MAX_ENTRIES = 3_000_000  # matrix entries in all
MIN_ITEMS = 3  # the newest items stay, however large they are
# cvxpy numbers its objects from one global counter and keeps global state while it compiles.
LOCK = threading.RLock()

T = TypeVar("T")
_items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()


def cached(key: Hashable, make: Callable[[], T], entries: Callable[[T], int]) -> T:
    """The cached item with this key, or else a new one from ``make``."""
    with LOCK:
        if found := _items.get(key):
            _items.move_to_end(key)
            return found[0]
        item = make()
        _items[key] = item, entries(item)
        while _is_full():
            _items.popitem(last=False)
        return item


def _is_full() -> bool:
    entries = sum(size for _, size in _items.values())
    return len(_items) > MAX_ITEMS or (len(_items) > MIN_ITEMS and entries > MAX_ENTRIES)


def fingerprint(nodes: list[Any]) -> Hashable:
    """A key that two lists of expressions and data share only if they compile alike.

    A variable is known by its order of appearance, so new variables give the same key.
    """
    order: dict[int, int] = {}

    def key(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return tuple([key(item) for item in node])
        if node is None or isinstance(node, str | slice | Number | np.generic):
            return repr(node)
        if isinstance(node, np.ndarray):
            return node.shape, node.dtype.str, hashlib.sha1(node.tobytes()).digest()
        if isinstance(node, cp.Variable):
            if node.id in order:
                return order[node.id]
            order[node.id] = len(order)
            return node.shape, key(list(internals.attributes(node).items()))
        if isinstance(node, cp.Constant | cp.Parameter):
            return key(node.value)
        if isinstance(node, cp.Expression | cp.Constraint):
            return type(node), node.shape, key(node.args), key(internals.settings(node))
        if sparse.issparse(node):
            csr = node.tocsr()
            return "sparse", csr.shape, key([csr.data, csr.indices, csr.indptr])
        return object()  # an unknown kind of data equals nothing, so it is compiled afresh

    return key(nodes)
