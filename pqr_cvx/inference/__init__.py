"""Standard errors, intervals and tests, for any method.

``bootstrap`` and ``sandwich`` are the two ways to estimate a covariance. Both return an
``intervals.Uncertainty``, from which the intervals and the ``wald`` tests follow. They also allow
for the bias that a ``reference`` fit removes.
"""
