"""Messages, their codec and errors. No I/O."""
