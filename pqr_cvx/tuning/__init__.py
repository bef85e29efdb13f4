"""Many fits of one method: paths along a grid of λ, and rules that choose among penalties."""
