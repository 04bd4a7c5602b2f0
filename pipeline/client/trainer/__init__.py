"""The trainer's side of a run: batches of results, their staleness, and commits."""
