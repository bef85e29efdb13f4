"""What the data and the penalty leave undetermined, and how it is normalised or refused."""
