"""Reads a checkpoint: its config, its weights and its adapters."""
