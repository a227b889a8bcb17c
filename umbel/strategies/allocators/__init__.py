"""Allocators: the frequency, power and block of each task."""
