"""Setting up separate hosts: their folders, keys, data and services."""
