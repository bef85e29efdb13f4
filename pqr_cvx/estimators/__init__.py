"""The estimators. Each states which loss and which effects make its program."""
