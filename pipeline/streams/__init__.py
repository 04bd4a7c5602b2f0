"""Every Redis command, key name and Lua script."""
