"""Tallies, pass@k and comparisons."""
