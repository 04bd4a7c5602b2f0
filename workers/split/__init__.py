"""Split decode: the first layers on a client, the rest on workers."""
