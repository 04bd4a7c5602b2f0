"""For trainers: tensors from batches, a small GRPO, and the TRL adapter."""
