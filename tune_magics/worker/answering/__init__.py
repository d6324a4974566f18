"""Put rows to a model for an evaluation: greedy answers, losses and label likelihoods."""
