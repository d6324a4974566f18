"""From a trained model to files that are proven to answer as it did."""
