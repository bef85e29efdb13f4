"""The normal equations of an interior-point step. ``ordering`` chooses how to factorise them."""
