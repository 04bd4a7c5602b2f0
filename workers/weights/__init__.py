"""Publishing and following policy versions."""
