"""``CentralPath.iterate`` as one compiled loop, for plain problems whose steps take microseconds.

There, Python's calls would cost more than the arithmetic. The loop calls the same kernels, by
their addresses: linking them in would compile them all again. It gives the same bits as Python,
so it can wait to be compiled until a process has shown that it solves many problems.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from pqr_cvx.arrays import Array
from pqr_cvx.solvers.structured import matrix, rows, skyline
from pqr_cvx.solvers.structured.compiled import strict_helper, strict_kernel
from pqr_cvx.solvers.structured.matrix import Matrix, Places

DAMPING = 0.9995  # the share of the way to the boundary that a step goes
SOFTNESS = 1e-4  # W stays below 1 / (this × μ), or steep rows would drown the rest in rounding

GRAM, DENSE, LAYERS, PENALTY, ELIMINATE, TRANSPOSED, FORWARD, BACKWARD, MULTIPLY = range(9)
PREDICT, CORRECT, REACH, MOVE, WEIGH = range(9, 14)


class State(NamedTuple):
    """What ``CentralPath`` and ``Bordered`` hold under the same names."""

    A: Matrix
    rows: Array
    lifts: Array
    x: Array
    W: Array
    g: Array
    e: Array
    z: Array
    step: Array
    downhill: Array
    order: Array
    skyline: Array
    places: Places
    L: Array
    diagonals: Array
    pivots: Array
    border: Array
    span: Array
    grams: Array
    products: Array
    together: bool


@strict_helper
def lengths(primal: float, dual: float, together: bool) -> tuple[float, float]:
    """The primal and dual steps' lengths, from their inverses."""
    if together:
        primal = dual = primal if primal > dual else dual
    return 1 / primal if primal > 1 else 1.0, 1 / dual if dual > 1 else 1.0


@strict_helper
def shrink(gap: float, primal: float, dual: float, on_dual: float, on_both: float) -> float:
    """Mehrotra's factor for μ: the cube of the share of the gap that the predictor would leave."""
    left = 1 - primal + ((dual - primal) * on_dual + primal * dual * on_both) / gap
    return 0.0 if left < 0 else (1.0 if left > 1 else left * left * left)


@strict_helper
def floor(mu: float) -> float:
    return SOFTNESS * (2 * mu if mu < 5e-3 else 1e-2)


def _typed_call(_: Any, address: Any, example: Any, arguments: Any) -> Any:
    """Call the kernel at this address, which returns something like the example."""
    for kind in arguments:  # nothing else checks them, so refuse what a kernel would misread
        for part in getattr(kind, "types", [kind]):
            if isinstance(part, types.Array) and (part.layout, part.dtype.bitwidth) != ("C", 64):
                return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds = [types.unliteral(kind) for kind in arguments]
        pointer = context.call_conv.get_function_type(example, kinds).as_pointer()
        given = [builder.extract_value(values[2], k) for k in range(len(kinds))]
        function = builder.inttoptr(values[0], pointer)
        return context.call_conv.call_function(builder, function, example, kinds, given)[1]

    return example(address, example, arguments), generate


_call: Any = intrinsic(_typed_call)


@strict_helper
def _factorise(s: State, at: Array) -> None:
    head, width = s.span[0, 1], len(s.order)
    for i in range(len(s.L)):
        s.L[i] = 0.0
    _call(at[GRAM], None, (s.A.X, s.A.spans, s.W, s.grams))
    _call(at[DENSE], None, (s.A, s.W, s.grams, s.places, s.L))
    if len(s.A.codes):
        _call(at[LAYERS], None, (s.A, s.W, s.places, s.L))
    if len(s.lifts):
        _call(at[PENALTY], None, (s.A, s.W, s.lifts, s.places, s.L))
    if head:
        _call(at[ELIMINATE], None, (s.L, s.skyline, s.diagonals, s.span[0, 0], head))
        _call(at[GRAM], None, (s.border, s.span, s.pivots, s.products))
        for i in range(width - head):
            for j in range(i + 1):
                s.border[i, head + j] -= s.products[0, i, j]
    _call(at[ELIMINATE], None, (s.L, s.skyline, s.diagonals, head, width))


@strict_helper
def _direction(s: State, at: Array) -> None:
    for i in range(len(s.step)):
        s.step[i] = s.downhill[i]
    _call(at[TRANSPOSED], None, (s.A, s.g, s.step))
    _call(at[FORWARD], None, (s.L, s.skyline, s.diagonals, s.order, s.step))
    _call(at[BACKWARD], None, (s.L, s.skyline, s.diagonals, s.order, s.step))
    _call(at[MULTIPLY], None, (s.A, s.step, s.e))


@strict_kernel
def _run(s: State, at: Array, gap: float, target: float, most: int) -> tuple[float, int]:
    count, steps = s.rows.shape[1], 0
    while steps == 0 or (steps < most and target <= gap < 1e60):
        _factorise(s, at)
        _direction(s, at)
        primal, dual, on_dual, on_both = _call(at[PREDICT], (0.0, 0.0, 0.0, 0.0), (s.x, count))
        primal, dual = lengths(primal, dual, s.together)
        mu = shrink(gap, primal, dual, on_dual, on_both) * gap / (2 * count)
        _call(at[CORRECT], None, (s.x, s.rows, mu))
        _direction(s, at)
        primal, dual = _call(at[REACH], (0.0, 0.0), (s.x, count))
        primal, dual = lengths(primal / DAMPING, dual / DAMPING, s.together)
        _call(at[MOVE], None, (s.x, count, primal, dual))
        for i in range(len(s.z)):
            s.z[i] += primal * s.step[i]
        gap = _call(at[WEIGH], 0.0, (s.x, s.rows, floor(gap / (2 * count))))
        steps += 1
    return gap, steps


def run(s: State, gap: float, target: float, most: int) -> tuple[float, int]:
    """Take from one to ``most`` steps, until the gap is below the target. Returns both."""
    return _run(s, _addresses(len(s.A.codes) > 0, len(s.lifts) > 0), gap, target, most)


@cache
def _addresses(layers: bool, penalty: bool) -> Array:
    """Each kernel that is needed, compiled for the types that the loop passes it."""
    number, count = types.float64, types.int64
    vector, table, cube, ints, grid = (
        number[::1],
        number[:, ::1],
        number[:, :, ::1],
        count[::1],
        count[:, ::1],
    )
    A = types.NamedTuple(
        [grid, table, grid, grid, grid, grid, table, grid, ints, ints, vector], Matrix
    )
    places = types.NamedTuple([ints, ints, grid, grid], Places)
    signatures: dict[int, tuple[Any, ...]] = {
        GRAM: (matrix.gram, table, grid, vector, cube),
        DENSE: (matrix.add_dense, A, vector, cube, places, vector),
        ELIMINATE: (skyline.eliminate, vector, grid, table, count, count),
        TRANSPOSED: (matrix.add_transposed, A, vector, vector),
        FORWARD: (skyline.forward, vector, grid, table, ints, vector),
        BACKWARD: (skyline.backward, vector, grid, table, ints, vector),
        MULTIPLY: (matrix.multiply, A, vector, vector),
        PREDICT: (rows.predict, table, count),
        CORRECT: (rows.correct, table, table, number),
        REACH: (rows.reach, table, count),
        MOVE: (rows.move, table, count, number, number),
        WEIGH: (rows.weigh, table, table, number),
    }
    if layers:
        signatures[LAYERS] = matrix.add_layers, A, vector, places, vector
    if penalty:
        signatures[PENALTY] = matrix.add_penalty, A, vector, ints, places, vector
    addresses = np.zeros(WEIGH + 1, np.int64)
    for index, (function, *kinds) in signatures.items():
        function.compile(tuple(kinds))
        compiled = function.overloads[tuple(kinds)]
        addresses[index] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return addresses
