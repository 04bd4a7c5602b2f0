"""Rollstream's heavy half: everything that needs torch."""
