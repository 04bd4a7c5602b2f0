"""Submit, await, consume, commit."""
