"""Standard errors, intervals and tests, on arrays and refit functions."""
