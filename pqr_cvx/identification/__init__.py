"""What the data and the penalty leave undetermined, and what a fit does about it.

``null_space`` finds the directions that change neither the fit nor the penalty. Before a solve,
``terms`` refuses or drops the terms that they affect, and ``singletons`` sets aside the rows that
say nothing about the slopes. After it, ``normalise`` picks the values that are reported.
"""
