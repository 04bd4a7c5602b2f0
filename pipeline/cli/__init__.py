"""The `rollstream` command."""
