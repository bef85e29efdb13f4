"""What one factor of a formula reads and calls, found without running it.

A name in backticks, or a lag, becomes a Python identifier that spells out its bytes. No two names
can then collide, and each can be read back.
"""

import ast
import re
from dataclasses import dataclass

import numpy as np
from formulaic.transforms import TRANSFORMS

from pqr_cvx.errors import DataError

SHIFTS = ("lag", "lead", "diff")
ALIAS = re.compile(r"_q((?:[0-9a-f]{2})+)_")
QUOTED = re.compile(r"`([^`]*)`|'[^']*'|\"[^\"]*\"")
CALENDAR = re.compile(r"(?<![\d.])(1[5-9]|20)\d\d(?!\d)")


@dataclass(frozen=True)
class Shift:
    """``lag(inner, k)``, ``lead(inner, k)`` or ``diff(inner, k)``: a variable named by its text."""

    text: str
    inner: "Expression"
    back: int  # how many periods it looks back; negative for a lead
    difference: bool


@dataclass(frozen=True)
class Expression:
    """One factor of a term: a variable, or Python code."""

    text: str  # as the coefficients' names spell it
    code: str | None = None  # None if it is just the variable named ``text``
    mentioned: tuple[str, ...] = ()  # names in the code, which may be variables
    wrapped: tuple[str, ...] = ()  # names that occur as C(name)
    called: tuple[str, ...] = ()
    dated: tuple[str, ...] = ()  # names that meet a calendar year, as in I(name >= 1990)
    shifts: tuple[Shift, ...] = ()
    opaque: bool = False  # whether it runs code that is not known to work row by row

    @property
    def names(self) -> tuple[str, ...]:
        return (self.text,) if self.code is None else (*self.mentioned, *self.wrapped)

    @property
    def subject(self) -> str:
        """What a message calls it: x for ``C(x)``."""
        return self.wrapped[0] if self.wrapped and self.text.startswith("C(") else self.text

    @property
    def reach(self) -> set[tuple[str, int]]:
        """Each name that it reads in the end, with how many periods back."""
        reach = {(name, 0) for name in self.names} - {(shift.text, 0) for shift in self.shifts}
        for shift in self.shifts:
            reach |= {(name, back + shift.back) for name, back in shift.inner.reach}
            if shift.difference:
                reach |= shift.inner.reach
        return reach


def alias(name: str) -> str:
    return f"_q{name.encode().hex()}_"


def aliased(text: str) -> str:
    """The text with an identifier for each name in backticks."""
    return QUOTED.sub(lambda found: alias(found[1]) if found[1] else found[0], text)


def spelt(code: str, quote: str = "`") -> str:
    """The code with its aliases read back."""
    return ALIAS.sub(lambda found: quote + bytes.fromhex(found[1]).decode() + quote, code)


def variable(identifier: str) -> Expression:
    return Expression(spelt(identifier, quote=""))


def python(code: str) -> Expression:
    """Aliased code, as an expression."""
    tree = ast.parse(code, mode="eval").body
    text, extractor = spelt(ast.unparse(tree)), _Extractor()
    tree = extractor.visit(tree)
    shifts = tuple(extractor.shifts)
    if shifts and isinstance(tree, ast.Name):
        return Expression(text, shifts=shifts)
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    in_c = [call.args[0] for call in calls if _name(call.func) == "C" and call.args]
    others = _names([node for node in nodes if node not in functions and node not in in_c])
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}  # of a lambda
    local.update(_names([node.target for node in nodes if isinstance(node, ast.comprehension)]))
    return Expression(
        text,
        code=ast.unparse(tree),
        mentioned=tuple(name for name in others if name not in local),
        wrapped=_names(in_c),
        called=_names(functions),
        dated=_names([part for node in nodes for part in _dated(node)]),
        shifts=shifts,
        opaque=not all(map(_row_by_row, functions)),
    )


class _Extractor(ast.NodeTransformer):
    """Turns each outermost lag, and each ``Q("name")``, into a variable."""

    def __init__(self) -> None:
        self.shifts: list[Shift] = []

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _name(node.func) in SHIFTS:
            self.shifts.append(_shift(node))
            return ast.Name(alias(self.shifts[-1].text))
        if _name(node.func) == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            return ast.Name(alias(str(node.args[0].value)))
        return self.generic_visit(node)


def _shift(call: ast.Call) -> Shift:
    text, kind = spelt(ast.unparse(call)), _name(call.func)
    options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    k = ast.unparse(options[0]) if options else "1"
    misnamed = any(keyword.arg != "k" for keyword in call.keywords)
    if not call.args or len(options) > 1 or misnamed or not k.isdigit():
        raise DataError(
            f"Cannot read {text}. Write {kind}(x), or {kind}(x, k) with k a whole number of "
            "periods such as 2. lag() looks back, and lead() ahead."
        )
    first = call.args[0]
    inner = variable(first.id) if isinstance(first, ast.Name) else python(ast.unparse(first))
    return Shift(text, inner, -int(k) if kind == "lead" else int(k), difference=kind == "diff")


def _name(node: ast.AST) -> str:
    return spelt(node.id, quote="") if isinstance(node, ast.Name) else ""


def _names(nodes: list[ast.AST] | list[ast.expr]) -> tuple[str, ...]:
    return tuple(filter(None, map(_name, nodes)))


def _dated(node: ast.AST) -> list[ast.AST]:
    """What this operation takes with ``.dt``, or with what looks like a year or date."""
    parts = list(ast.iter_child_nodes(node))
    constants = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
    if getattr(node, "attr", "") == "dt" or any(map(CALENDAR.search, constants)):
        return [part.value if isinstance(part, ast.Attribute) else part for part in parts]
    return []


def _row_by_row(function: ast.expr) -> bool:
    if isinstance(function, ast.Attribute):
        from_numpy = _name(function.value) == "np"
        return from_numpy and isinstance(getattr(np, function.attr, None), np.ufunc)
    return _name(function) in TRANSFORMS
