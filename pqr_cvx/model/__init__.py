"""What a model is made of: blocks of unknowns, a loss, penalties, and the program they state."""
