"""Canonicalization: from a program's declaration to the canonical form of ``solvers.problem``.

``compiler`` runs the stages, once for all the fits that differ only in weights and λs:

1. ``affine`` reads the affine parts of each expression as sparse matrices;
2. ``equilibration`` rescales what is left, so that its numbers are near one;
3. ``conic`` has cvxpy compile that to a cone program, with nuclear norms split by ``chordal``;
4. ``presolve`` eliminates the epigraph variables that cvxpy introduced.

``algebra`` and ``cache`` serve every stage. ``separability`` splits the result into summands, which
take a draw's weights, and ``penalty_structure`` reads off its coupling graph and its null space.
"""
