from pqr_cvx.solvers.problem import Problem

fitted, residuals, column_sums = Problem.fitted, Problem.residuals, Problem.column_sums  # SHIM
