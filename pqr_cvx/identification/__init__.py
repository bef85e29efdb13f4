"""What the data and the penalty leave undetermined, and what a fit does about it.

``null_space`` finds the directions that change neither the fit nor the penalty. Before a solve,
``rank_condition`` refuses or drops the terms that they affect, and ``singletons`` excludes the rows
that carry no information on the slopes. After it, ``normalise`` picks the values that are reported.
``subsample_rank`` tests many bootstrap draws at once for a loss of rank.
"""
