"""Linear expressions in the user's words, such as ``x[0.25] - 2*z = 1``, become matrices."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

UNKNOWN_NAME = re.compile(r"`[^`]*`|(?<![\w.])[^\W\d][\w.]*(\(([^()]|\([^()]*\))*\))?(\[[^\]]*\])?")
STAND_IN = re.compile(r"\b_(\d+)\b")  # for the k-th name, while Python parses the arithmetic
QUANTILE = r"(?:\s*\[\s*(\d*\.?\d+(?:[eE]-?\d+)?)\s*\])?"


class Mention(NamedTuple):
    """A name in the user's text."""

    text: str
    terms: list[int]  # one coefficient's position, or those of a term's dummies
    quantile: int | None  # its position, if the text gives one


class Combination(NamedTuple):
    """Σ weight · coefficient + constant, with the coefficients flattened term by term."""

    label: str
    quantile: int | None  # the position of its one quantile, if it does not span several
    weights: dict[int, float]
    constant: float


def parse(
    hypothesis: str, terms: Sequence[str], quantiles: Sequence[Any], bare: Sequence[int] = ()
) -> tuple[sparse.csr_array, Array]:
    """R and r in R b = r, from equations such as ``union[0.25] = union[0.75], married = 0``.

    ``bare`` has the positions of the quantiles that a bare name stands for, if not all.
    """
    if not isinstance(hypothesis, str):
        raise DataError('A hypothesis is one text, with commas between equations: "x = 0, z = 1".')
    reader, equations = _Reader(hypothesis, terms, quantiles, bare), []
    for chain in reader.text.split(","):
        sides = re.split("(?<![<>!])==?", chain)
        links = [f"({left}) - ({right})" for left, right in pairwise(sides)]
        equations += [row for link in links or sides for row in reader.combinations(link)]
    distinct = {(frozenset(row.weights.items()), row.constant): row for row in equations}.values()
    R = matrix((row.weights for row in distinct), len(terms) * len(quantiles))
    return R, -np.array([row.constant for row in distinct])


def combinations(text: str, terms: Sequence[str], quantiles: Sequence[Any]) -> list[Combination]:
    """Expressions separated by commas. Each gives one for every quantile and every dummy."""
    if not isinstance(text, str):
        raise DataError(f'A linear combination is text, such as "x + 2*z", not {text!r}.')
    reader = _Reader(text, terms, quantiles)
    if "=" in reader.text:
        raise DataError(f"{text!r} is an equation. Leave out the =, or use wald_test.")
    return [row for part in reader.text.split(",") for row in reader.combinations(part)]


def matrix(rows: Iterable[Mapping[int, float]], width: int) -> sparse.csr_array:
    """From each row's weights by column. No zero is stored, since zero times NaN is NaN."""
    weights, columns, ends = [], [], [0]
    for row in rows:
        for column, weight in row.items():
            if weight:
                weights.append(weight)
                columns.append(column)
        ends.append(len(columns))
    parts = np.array(weights, float), np.array(columns, np.int32), np.array(ends, np.int32)
    return sparse.csr_array(parts, (len(ends) - 1, width))


class _Reader:
    """The user's text, with a stand-in for each name, since names may hold any sign at all."""

    def __init__(
        self, text: str, terms: Sequence[str], quantiles: Sequence[Any], bare: Sequence[int] = ()
    ) -> None:
        self.original, self.terms, self.quantiles = text, terms, quantiles
        self.bare = bare or range(len(quantiles))
        self.mentions: list[Mention] = []
        members: dict[str, list[int]] = {}
        for j, term in enumerate(terms):
            members.setdefault(validation.LEVEL.sub("", term), []).append(j)
        members |= {term: [j] for j, term in enumerate(terms)}
        squeezed = _squeezed(text)
        names = sorted((name for name in members if _squeezed(name) in squeezed), key=len)[::-1]
        spelt = "|".join(f"({_spellings(name)})" for name in names) or "(?!)"
        pattern = re.compile(rf"(?<![\w.])(?:{spelt})(?![\w.(]|\[T\.){QUANTILE}")

        def stand_in(found: re.Match[str]) -> str:
            *by_name, tau = found.groups()
            name = next(name for name, hit in zip(names, by_name, strict=True) if hit)
            if tau is not None:
                validation.choice("The quantile", float(tau), quantiles)
            quantile = None if tau is None else quantiles.index(float(tau))
            self.mentions.append(Mention(found[0], members[name], quantile))
            return f"_{len(self.mentions) - 1}"

        self.text = pattern.sub(stand_in, text).replace("−", "-").replace("\n", " ")
        if unknown := UNKNOWN_NAME.search(pattern.sub(" ", text)):
            name = unknown[0].strip("`")
            raise DataError(
                f"The model has no coefficient {name!r}.{validation.nearest(name, terms)}"
            )

    def combinations(self, expression: str) -> Iterator[Combination]:
        """A bare name stands for every quantile, and a term such as ``C(year)`` for each dummy."""
        try:
            with np.errstate(all="ignore"):
                linear = self._linear(ast.parse(expression.strip(), mode="eval").body)
        except (SyntaxError, RecursionError):
            raise self._unreadable("a sign, a number or a bracket is missing or extra") from None
        if not np.isfinite(linear).all():
            raise self._unreadable("a number in it is not finite")
        used = [int(k) for k in STAND_IN.findall(expression)]
        if not used:
            raise self._unreadable("a part of it names no coefficient")
        sizes = {len(self.mentions[k].terms) for k in used} - {1}
        if len(sizes) > 1:
            raise DataError(
                f"{self.original!r} joins terms with different numbers of coefficients."
            )
        K, any_bare = len(self.quantiles), any(self.mentions[k].quantile is None for k in used)
        for dummy in range(max(sizes, default=1)):
            for current in self.bare if any_bare else [0]:
                weights: dict[int, float] = {}
                for k in used:
                    _, terms, stated = self.mentions[k]
                    at = terms[dummy % len(terms)] * K + (current if stated is None else stated)
                    weights[at] = weights.get(at, 0.0) + linear[k]
                spanned = {current} if any_bare else {at % K for at in weights}
                quantile = spanned.pop() if len(spanned) == 1 else None
                yield Combination(self._label(expression, dummy), quantile, weights, linear[-1])

    def _label(self, expression: str, dummy: int) -> str:
        def name(found: re.Match[str]) -> str:
            text, terms, quantile = self.mentions[int(found[1])]
            if len(terms) == 1:
                return text
            suffix = "" if quantile is None else f"[{self.quantiles[quantile]}]"
            return self.terms[terms[dummy]] + suffix

        return STAND_IN.sub(name, expression).strip()

    def _linear(self, node: ast.expr) -> Array:
        """The weight on each mention, and then the constant."""
        linear = np.zeros(len(self.mentions) + 1)
        match node:
            case ast.Name(name) if STAND_IN.fullmatch(name):
                linear[int(name[1:])] = 1
                return linear
            case ast.Constant(int(value) | float(value)):
                linear[-1] = value
                return linear
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._linear(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._linear(operand)
            case ast.BinOp(left, operator, right):
                return self._joined(self._linear(left), operator, self._linear(right))
        raise self._unreadable("only + - * / and ** can join names and numbers")

    def _joined(self, left: Array, operator: ast.operator, right: Array) -> Array:
        left_is_number, right_is_number = not left[:-1].any(), not right[:-1].any()
        match operator:
            case ast.Add():
                return left + right
            case ast.Sub():
                return left - right
            case ast.Mult() if left_is_number:
                return left[-1] * right
            case ast.Mult() if right_is_number:
                return left * right[-1]
            case ast.Div() if right_is_number:
                return left / right[-1]
            case ast.Pow() if left_is_number and right_is_number:
                return np.append(left[:-1], left[-1] ** right[-1])
            case ast.Mult() | ast.Div() | ast.Pow():
                raise self._unreadable("it is not linear in the coefficients, so use fit.nlcom")
        raise self._unreadable("only + - * / and ** can join names and numbers")

    def _unreadable(self, why: str) -> DataError:
        return DataError(f"Cannot read {self.original!r} as linear equations or sums: {why}.")


def _squeezed(text: str) -> str:
    return re.sub(r"[\s`]", "", text).replace('"', "'")


@lru_cache
def _spellings(name: str) -> str:
    """A pattern for a name with any backticks, either kind of quote, and free spaces in calls."""
    if re.fullmatch(r"[\d.]+", name):  # without its backticks, this name is a number
        return f"`{re.escape(name)}`"
    pattern, depth = "`?", 0
    for sign in name.replace("`", ""):
        depth += (sign == "(") - (sign == ")")
        pattern += {" ": " *", "'": "['\"]", '"': "['\"]"}.get(sign, re.escape(sign))
        pattern += "[ `]*" if depth > 0 and sign != " " else "`?"
    return pattern
