"""Tables and plots, from plain frames."""
