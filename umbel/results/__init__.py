"""The run folder, statistics and the report."""
