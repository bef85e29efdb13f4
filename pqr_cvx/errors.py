"""What pqr_cvx raises and warns about."""


class PqrError(Exception):
    """The base of every error raised by pqr_cvx."""


class DataError(PqrError, ValueError):
    """The data, the formula or an argument cannot be used as given."""


class PenaltyError(PqrError, ValueError):
    """A penalty or constraint is not convex, or does not suit the model."""


class SolverError(PqrError, RuntimeError):
    """The solver cannot take the problem, or did not certify an optimum."""


class InferenceError(PqrError, ValueError):
    """The standard errors or the test asked for are not available for this fit."""


class CheckpointError(PqrError, ValueError):
    """A checkpoint folder holds batches of a different simulation."""


class PqrWarning(UserWarning):
    """The result stands, but deserves a second look."""
