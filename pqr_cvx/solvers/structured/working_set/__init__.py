"""Working-set methods: solve a smaller problem, and check that its optimum solves the whole."""
