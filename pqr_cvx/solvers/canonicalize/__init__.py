"""From the declared cvxpy problem to the standard form that the solvers take."""
