"""From a user's formula and data frame to a validated, labelled and scaled panel.

``sample.build`` is the entrance. It parses the ``formula``, reads columns from the ``frame``, takes
``lags``, drops and sorts ``rows``, evaluates the ``factors``, multiplies them into the ``design``,
and returns a ``panel``. ``new_data`` codes rows for prediction in the same way.
"""
