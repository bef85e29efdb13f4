# SHIM
from typing import Any

from pqr_cvx.solvers.canonicalize.compiler import compile_program


def compiled(program: Any, scaled: Any) -> Any:
    terms, declaration = compile_program(program, scaled)
    return terms, declaration.names
