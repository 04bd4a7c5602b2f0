"""Output files and training folders."""
