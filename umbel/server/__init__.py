"""The coordinator and its clock, aggregation, checkpoints, and the Flower strategy around them."""
