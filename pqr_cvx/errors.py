"""What pqr_cvx raises and warns about."""


class PqrError(Exception):
    """The base of every error raised by pqr_cvx.

    Examples
    --------
    >>> try:
    ...     pq.QuantReg("foodexp ~ incme", engel)
    ... except pq.PqrError as error:
    ...     print(error)
    The data has no column 'incme'. Did you mean 'income'?
    """


class DataError(PqrError, ValueError):
    """The data, the formula or an argument cannot be used as given.

    Examples
    --------
    >>> pq.QuantReg("foodexp ~ income**2", engel)
    Traceback (most recent call last):
    pqr_cvx.errors.DataError: In a formula, income**2 is not a power. Write I(income**2).
    """


class PenaltyError(PqrError, ValueError):
    """A penalty, loss or constraint is not convex, or does not suit the model.

    Examples
    --------
    >>> pq.L1(-1)
    Traceback (most recent call last):
    pqr_cvx.errors.PenaltyError: λ must be a finite number, zero or more, not -1.
    """


class SolverError(PqrError, RuntimeError):
    """The solver cannot take the problem, or did not certify an optimum.

    Examples
    --------
    >>> model = pq.PanelQR("lwage ~ union", wages, entity="nr")
    >>> model.fit(pq.GroupLasso(groups="educ"), solver="highs")
    Traceback (most recent call last):
    pqr_cvx.errors.SolverError: solver="highs" takes only piecewise-linear and quadratic ...
    """


class InferenceError(PqrError, ValueError):
    """The standard errors or the test asked for are not available for this fit.

    Examples
    --------
    >>> pq.QuantReg("foodexp ~ income", engel).fit().std_errors
    Traceback (most recent call last):
    pqr_cvx.errors.InferenceError: This result has no standard errors yet. ...
    """


class CheckpointError(PqrError, ValueError):
    """A checkpoint folder belongs to a different simulation, or is damaged.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     for lam in (1, 2):
    ...         _ = pq.simulate.run(pq.simulate.Design(), {"L2": pq.L2(lam)}, 2, checkpoint=folder)
    Traceback (most recent call last):
    pqr_cvx.errors.CheckpointError: The checkpoint in ... belongs to a different simulation: ...
    """


class PqrWarning(UserWarning):
    """The result stands, but deserves a second look, as when some draws failed.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=pq.PqrWarning):
    ...     pq.simulate.run(pq.simulate.Design(), {"Broken": lambda data: 1 / 0}, reps=2)
    Traceback (most recent call last):
    pqr_cvx.errors.PqrWarning: 2 fits failed, the first in Broken: ZeroDivisionError: ...
    """
