"""Ways to drive the coordinator: in this process, under `flwr run`, many at once, or from a finished ledger."""
