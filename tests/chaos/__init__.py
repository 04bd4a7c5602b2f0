"""A seeded chaos harness: `python -m tests.chaos --help`."""
