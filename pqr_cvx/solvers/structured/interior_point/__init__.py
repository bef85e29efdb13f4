"""The interior-point method: the iteration in ``mehrotra``, and the algebra of each kind of row."""
