"""From a user's formula and data frame to a validated, labelled and scaled panel.

``sample.build`` is the entrance. It parses the ``formula``, reads columns from the ``frame``, takes
``lags``, drops and sorts the rows, evaluates the ``factors``, multiplies them into the ``design``,
and returns a ``panel``. ``rounding_error`` measures each column's precision and ``scaling``
conditions the design. ``new_data`` codes rows for prediction as the sample was coded.
"""
