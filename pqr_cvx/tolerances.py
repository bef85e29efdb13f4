"""The tolerances that are used outside the solvers. Each is relative to the size of what it tests.

The solvers' stopping rules and the certificate's thresholds are stated where they are used.
"""

MACHINE = 1e-14  # the rounding error of a few floating-point operations
ROUNDING = 1e-12  # the rounding error of a long sum, or of a number parsed from text
SINGULAR = 1e-9  # the norm of a unit column after projection, below which it is collinear
ILL_CONDITIONED = 1e-7  # the least eigenvalue of a correlation matrix that is safe to invert
TIE = 1e-7  # two objectives or criteria that are this close are taken as equal
SOLVER = 1e-6  # the error that a certified solve may leave in a coefficient or a fitted value
TINY = 1e-300  # a floor for a denominator that may be exactly zero
