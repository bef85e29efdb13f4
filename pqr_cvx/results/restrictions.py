"""Reading linear restrictions, such as ``x[0.25] - 2*z = 1``, into the R and r of R b = r.

A coefficient's name may hold any character, so each is first replaced by a placeholder. Python's
parser then reads the arithmetic. (formulaic's ``LinearConstraints`` cannot read ``x = -1`` or
``1e-3``, and takes ``x = z = 0`` for one equation.)
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pqr_cvx import validation
from pqr_cvx.arrays import Array
from pqr_cvx.errors import DataError

PLACEHOLDER = re.compile(r"\b_(\d+)\b")  # _0, _1, ... for the names, in order of appearance
QUANTILE_SUFFIX = r"(?:\s*\[\s*(\d*\.?\d+(?:[eE]-?\d+)?)\s*\])?"  # the optional [0.25]
EQUALS = re.compile("(?<![<>!])==?")
# Text in backticks, or an identifier with any (arguments) and [level].
ANY_NAME = re.compile(r"`[^`]*`|(?<![\w.])[^\W\d][\w.]*(\(([^()]|\([^()]*\))*\))?(\[[^\]]*\])?")

Weights = Mapping[tuple[int, int], float]  # by the positions of a term and of a quantile


class Combination(NamedTuple):
    """Σ weight × coefficient + constant."""

    label: str
    quantile: int | None  # its position, or None if the combination spans several
    weights: Weights
    constant: float


def equations(
    text: str, terms: Sequence[str], quantiles: Sequence[Any], tested: Sequence[int]
) -> tuple[sparse.csr_array, Array]:
    """R and r, from equations such as ``union[0.25] = union[0.75], married = 0``.

    A name without a quantile gives one equation for each of the ``tested`` quantiles.
    """
    if not isinstance(text, str):
        raise DataError('A hypothesis is one text, with commas between equations: "x = 0, z = 1".')
    parser = _Parser(text, terms, quantiles)
    rows: list[Combination] = []
    for chain in parser.arithmetic.split(","):
        differences = [f"({left}) - ({right})" for left, right in pairwise(EQUALS.split(chain))]
        for expression in differences or [chain]:  # an expression alone is equated to zero
            rows += parser.expand(expression, tested)
    distinct = {(frozenset(row.weights.items()), row.constant): row for row in rows}.values()
    R = matrix([row.weights for row in distinct], (len(terms), len(quantiles)))
    return R, -np.array([row.constant for row in distinct])


def combinations(text: str, terms: Sequence[str], quantiles: Sequence[Any]) -> list[Combination]:
    """The linear combinations in a text such as ``x + 2*z, C(year)[0.5]``."""
    if not isinstance(text, str):
        raise DataError(f'A linear combination is text, such as "x + 2*z", not {text!r}.')
    parser, every_quantile = _Parser(text, terms, quantiles), range(len(quantiles))
    if "=" in parser.arithmetic:
        raise DataError(f"{text!r} is an equation. Leave out the =, or use wald_test.")
    expressions = parser.arithmetic.split(",")
    return [row for expression in expressions for row in parser.expand(expression, every_quantile)]


def matrix(rows: Iterable[Weights], shape: tuple[int, ...]) -> sparse.csr_array:
    """The matrix R that applies each row's weights to ``params.ravel()``, for params of this shape.

    It stores no zeros, since zero times an unidentified coefficient would be NaN.
    """
    n_terms, K = shape
    values, columns, starts = [], [], [0]
    for weights in rows:
        for (j, k), weight in weights.items():
            if weight:
                values.append(weight)
                columns.append(j * K + k)
        starts.append(len(columns))
    return sparse.csr_array((values, columns, starts), (len(starts) - 1, n_terms * K), dtype=float)


class _Name(NamedTuple):
    """One occurrence of a name in the text."""

    text: str
    terms: list[int]  # the position of one coefficient, or those of a term's dummies
    quantile: int | None  # its position, if the text gives one


class _Parser:
    """The user's text, split into its ``names`` and the ``arithmetic`` on their placeholders."""

    def __init__(self, text: str, terms: Sequence[str], quantiles: Sequence[Any]) -> None:
        self.text, self.terms, self.quantiles = text, terms, quantiles
        self.names: list[_Name] = []
        known = _names_in(text, terms)
        alternatives = "|".join(f"({_pattern(name)})" for name in known) or "(?!)"
        pattern = re.compile(rf"(?<![\w.])(?:{alternatives})(?![\w.(]|\[T\.){QUANTILE_SUFFIX}")

        def placeholder(match: re.Match[str]) -> str:
            *groups, tau = match.groups()  # one group for each known name, of which one matched
            positions = next(at for at, group in zip(known.values(), groups, strict=True) if group)
            if tau is not None:
                validation.choice("The quantile", float(tau), quantiles)
            quantile = None if tau is None else quantiles.index(float(tau))
            self.names.append(_Name(match[0], positions, quantile))
            return f"_{len(self.names) - 1}"

        self.arithmetic = pattern.sub(placeholder, text).replace("−", "-").replace("\n", " ")
        if unknown := ANY_NAME.search(pattern.sub(" ", text)):
            name = unknown[0].strip("`")
            hint = validation.nearest(name, terms)
            raise DataError(f"The model has no coefficient {name!r}.{hint}")

    def expand(self, expression: str, quantiles: Sequence[int]) -> Iterator[Combination]:
        """A combination for each dummy of a term, and for each quantile if a name gives none."""
        *multipliers, constant = self._evaluate(expression)
        used = [(self.names[int(i)], multipliers[int(i)]) for i in PLACEHOLDER.findall(expression)]
        if not used:
            raise self._unreadable("a part of it names no coefficient")
        n_dummies = max(len(name.terms) for name, _ in used)
        if any(1 < len(name.terms) < n_dummies for name, _ in used):
            raise DataError(f"{self.text!r} joins terms with different numbers of coefficients.")

        stated = {name.quantile for name, _ in used}
        if None in stated:
            row_quantiles: Sequence[Any] = quantiles
        else:
            row_quantiles = list(stated) if len(stated) == 1 else [None]
        for dummy, row_quantile in product(range(n_dummies), row_quantiles):
            weights: dict[tuple[int, int], float] = {}
            for name, multiplier in used:
                j = name.terms[dummy if len(name.terms) > 1 else 0]
                k = row_quantile if name.quantile is None else name.quantile
                weights[j, k] = weights.get((j, k), 0.0) + multiplier
            yield Combination(self._label(expression, dummy), row_quantile, weights, constant)

    def _label(self, expression: str, dummy: int) -> str:
        """The expression as the user wrote it, with this dummy in place of its term."""

        def written(placeholder: re.Match[str]) -> str:
            name = self.names[int(placeholder[1])]
            if len(name.terms) == 1:
                return name.text
            suffix = "" if name.quantile is None else f"[{self.quantiles[name.quantile]}]"
            return self.terms[name.terms[dummy]] + suffix

        return PLACEHOLDER.sub(written, expression).strip()

    def _evaluate(self, expression: str) -> Array:
        """An affine expression as a vector: the multiplier of each name, and then the constant."""
        try:
            with np.errstate(all="ignore"):
                affine = self._affine(ast.parse(expression.strip(), mode="eval").body)
        except (SyntaxError, RecursionError, OverflowError):
            raise self._unreadable("a sign, a number or a bracket is missing or extra") from None
        if not np.isfinite(affine).all():
            raise self._unreadable("a number in it is not finite")
        return affine

    def _affine(self, node: ast.expr) -> Array:
        positions = np.arange(len(self.names) + 1)
        match node:
            case ast.Name(placeholder) if PLACEHOLDER.fullmatch(placeholder):
                return np.where(positions == int(placeholder[1:]), 1.0, 0.0)
            case ast.Constant(int(number) | float(number)):
                return np.where(positions == len(self.names), float(number), 0.0)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._affine(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._affine(operand)
            case ast.BinOp(left, ast.Add(), right):
                return self._affine(left) + self._affine(right)
            case ast.BinOp(left, ast.Sub(), right):
                return self._affine(left) - self._affine(right)
            case ast.BinOp(left, ast.Mult() | ast.Div() | ast.Pow() as operator, right):
                return self._product(self._affine(left), operator, self._affine(right))
        raise self._unreadable("only + - * / and ** can join names and numbers")

    def _product(self, left: Array, operator: ast.operator, right: Array) -> Array:
        """A product, quotient or power, if it is still affine."""
        left_is_number, right_is_number = not left[:-1].any(), not right[:-1].any()
        match operator:
            case ast.Mult() if left_is_number:
                return left[-1] * right
            case ast.Mult() if right_is_number:
                return left * right[-1]
            case ast.Div() if right_is_number:
                return left / right[-1]
            case ast.Pow() if left_is_number and right_is_number:
                return np.append(left[:-1], left[-1] ** right[-1])
        raise self._unreadable("it is not linear in the coefficients, so use fit.nlcom")

    def _unreadable(self, why: str) -> DataError:
        return DataError(f"Cannot read {self.text!r} as linear equations or sums: {why}.")


def _names_in(text: str, terms: Sequence[str]) -> dict[str, list[int]]:
    """The coefficients and terms that the text may name, longest first, with their positions."""
    positions: dict[str, list[int]] = {}
    for j, term in enumerate(terms):
        positions.setdefault(validation.LEVEL.sub("", term), []).append(j)
    positions |= {term: [j] for j, term in enumerate(terms)}
    positions |= _lag_ranges(text, positions)
    compact_text = _compact(text)
    present = [name for name in positions if _compact(name) in compact_text]
    return {name: positions[name] for name in sorted(present, key=len, reverse=True)}


def _lag_ranges(text: str, positions: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """Names such as ``lead(d, 1:3)``, for each range in the text whose terms the model has."""
    ranges = {}
    for first, last in validation.LAG_RANGE.findall(text):
        lags = range(int(first), int(last) + 1)
        for name in positions:
            before, found, after = name.rpartition(f", {first})")
            if found and lags and all(f"{before}, {k}){after}" in positions for k in lags):
                members = [j for k in lags for j in positions[f"{before}, {k}){after}"]]
                ranges[f"{before}, {first}:{last}){after}"] = members
    return ranges


def _compact(text: str) -> str:
    """The text without spaces or backticks, and with one kind of quote."""
    return re.sub(r"[\s`]", "", text).replace('"', "'")


def _pattern(name: str) -> str:
    """A regular expression for a name, with any backticks, either quote, and spaces in calls."""
    if re.fullmatch(r"[\d.]+", name):  # without its backticks, this name would be a number
        return f"`{re.escape(name)}`"
    pattern, depth = "`?", 0
    for character in name.replace("`", ""):
        depth += (character == "(") - (character == ")")
        pattern += {" ": " *", "'": "['\"]", '"': "['\"]"}.get(character, re.escape(character))
        pattern += "[ `]*" if depth > 0 and character != " " else "`?"
    return pattern
