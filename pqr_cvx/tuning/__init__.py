"""Many fits of one method: grids of λ, and rules that choose among candidates."""
