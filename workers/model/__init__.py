"""One forward path over unmodified transformers models."""
