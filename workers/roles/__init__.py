"""Thin adapters from messages to an engine, one for each kind of worker."""
