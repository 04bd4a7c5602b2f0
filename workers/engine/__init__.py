"""What computes: the scheduler, the sampler, and the engines behind one protocol."""
