"""The general-purpose solvers, and the forms in which they take a problem."""
