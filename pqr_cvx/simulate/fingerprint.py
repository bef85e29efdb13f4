"""A hash of an estimator or a design: its bytecode, and the functions and values that it uses.

An edit may change the result of a single replication, which only a full replay would find. So a
resumed study replays every saved cell if the hash has changed, and a few if not (see
resume_check.py). Comments, layout and file names do not affect it.

A hash of cloudpickle's output would miss an edit to an imported function. For a script that
defines a class, it would also differ from one run to the next.
"""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any) -> str:
    """Hash every object that can be reached from the value, by depth-first search."""
    digest = hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}  # storing the object stops its id being reused
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, SCALARS):
            digest.update(f"{item!r},".encode())
        elif id(item) in seen:
            digest.update(f"@{seen[id(item)][0]},".encode())
        else:
            # Python may or may not intern equal constants, so these are hashed by value alone.
            if not isinstance(item, tuple | frozenset):
                seen[id(item)] = len(seen), item
            parts = list(_parts(item))
            digest.update(f"{type(item).__name__}[{len(parts)}],".encode())
            stack += parts
    return digest.hexdigest()[:16]


def _parts(item: Any) -> Iterable[Any]:
    """The objects that determine this one's behaviour."""
    match item:
        case FunctionType():
            return _function_parts(item)
        case CodeType():
            return item.co_code, item.co_consts, item.co_names
        case ModuleType():
            return [item.__name__]
        case type():
            return _class_parts(item)
        case property():
            return [item.fget]
        case cached_property():
            return [item.func]
        case staticmethod() | classmethod():
            return [item.__func__]
        case np.ndarray() if not item.dtype.hasobject:
            import joblib  # it is slow to load

            return [joblib.hash(item)]
        case set() | frozenset():
            return sorted(item, key=repr)
        case dict():
            return item.items()
        case list() | tuple():
            return item
    return _pickled_state(item)


def _pickled_state(item: Any) -> list[Any]:
    """What a pickle would keep of an object, or just its class if it cannot be pickled."""
    try:
        reduced = item.__reduce_ex__(4)
    except Exception:
        return [type(item)]
    if isinstance(reduced, str):  # a name, as for a ufunc or a cached function
        return [reduced, getattr(item, "__wrapped__", None)]
    # A constructor, its arguments and a state, then iterators over a container's items.
    return [*reduced[:3], *(list(entries or ()) for entries in reduced[3:5])]


def _function_parts(function: FunctionType) -> list[Any]:
    """Its code, defaults and closure, and for a user's function the globals that it names."""
    reached = []
    for cell in function.__closure__ or ():
        try:
            reached.append(cell.cell_contents)
        except ValueError:  # a variable that has no value yet
            continue
    names = _names_used(function.__code__)
    if _is_user_code(function.__module__):
        reached += _look_up(names, function.__globals__)
    modules = [m for m in reached if isinstance(m, ModuleType) and _is_user_code(m.__name__)]
    reached += [_look_up(names, vars(module)) for module in modules]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *reached]


def _names_used(code: CodeType) -> list[str]:
    inner = (_names_used(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted(set(code.co_names).union(*inner))


def _look_up(names: list[str], namespace: Mapping[str, Any]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _class_parts(kind: type) -> list[Any]:
    """The name of a library's class, or the bases and members of a user's."""
    if not _is_user_code(kind.__module__):
        return [kind.__qualname__]
    members = [
        (name, member)
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    ]
    return [*kind.__bases__, *members]


def _is_user_code(module: str | None) -> bool:
    """Whether a module is a script, a notebook or a file of the user's, and not a library."""
    package = str(module).partition(".")[0]
    if package == "pqr_cvx":
        return str(module).startswith("pqr_cvx.experiments")
    path = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    installed = path.startswith(LIBRARY_PATHS) or "site-packages" in path
    return not installed and package not in sys.stdlib_module_names
