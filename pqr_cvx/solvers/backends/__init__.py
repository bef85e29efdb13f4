"""Every solver but the structured one: Clarabel, HiGHS, cvxpy's, and least squares."""
