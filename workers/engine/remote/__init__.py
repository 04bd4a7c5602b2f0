"""vLLM and SGLang as engines."""
