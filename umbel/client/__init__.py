"""A device: its data, its training and its cost report, and the ClientApp around it."""
