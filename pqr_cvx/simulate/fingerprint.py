"""A hash of an estimator or a design: its bytecode, and the functions and values that it uses.

It tells a resumed study whether it must replay every saved cell or only a few (see replay.py). A
needless change of hash so costs time, and never a result. Comments, layout and file names do not
count. A hash of the pickle would not serve: it omits the code of imported functions, and differs
between two runs of one script.
"""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any) -> str:
    """Hash every object that can be reached from the value, by depth-first search."""
    digest = hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id from being reused
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, SCALARS):
            digest.update(f"{item!r},".encode())
        elif id(item) in seen:
            digest.update(f"@{seen[id(item)][0]},".encode())
        else:
            # Python may or may not merge equal constants, so their identity must not count.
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
        case np.ndarray() | pd.DataFrame() | pd.Series() | pd.Index() if _holds_no_functions(item):
            import joblib  # it is slow to load

            return [joblib.hash(item)]
        case set() | frozenset():
            return sorted(item, key=repr)
        case dict():
            return item.items()
        case list() | tuple():
            return item
    return _pickled_state(item)


def _holds_no_functions(item: Any) -> bool:
    values = np.asarray(item)
    return values.dtype != object or not any(map(callable, values.flat))


def _pickled_state(item: Any) -> list[Any]:
    """What a pickle would keep of an object, or just its class if it cannot be pickled."""
    try:
        recipe = item.__reduce_ex__(4)
    except Exception:
        return [type(item)]
    if isinstance(recipe, str):  # a name, as for a ufunc or a cached function
        return [recipe, getattr(item, "__wrapped__", None)]
    return [*recipe[:3], *(list(entries or ()) for entries in recipe[3:5])]


def _function_parts(function: FunctionType) -> list[Any]:
    """Its code, defaults and closure, and for a user's function the globals that it names."""
    reached = []
    for cell in function.__closure__ or ():
        try:
            reached.append(cell.cell_contents)
        except ValueError:  # a variable that has no value yet
            continue
    names = _names_used(function.__code__)
    if _is_users(function.__module__):
        reached += _look_up(names, function.__globals__)
    modules = [m for m in reached if isinstance(m, ModuleType) and _is_users(m.__name__)]
    reached += [_look_up(names, vars(module)) for module in modules]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *reached]


def _names_used(code: CodeType) -> list[str]:
    inner = (_names_used(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted(set(code.co_names).union(*inner))


def _look_up(names: list[str], namespace: Mapping[str, Any]) -> list[Any]:
    return [namespace[name] for name in names if name in namespace]


def _class_parts(kind: type) -> list[Any]:
    """A library's class is known by its name, and a user's by its bases and members."""
    if not _is_users(kind.__module__):
        return [kind.__qualname__]
    members = [
        (name, member)
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    ]
    return [*kind.__bases__, *members]


def _is_users(module: str | None) -> bool:
    """Whether a module is a script, a notebook or a file of the user's, and not a library."""
    package = str(module).partition(".")[0]
    if package == "pqr_cvx":
        return str(module).startswith("pqr_cvx.experiments")
    path = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    installed = path.startswith(INSTALLED) or "site-packages" in path
    return not installed and package not in sys.stdlib_module_names
