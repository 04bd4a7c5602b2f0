"""HTTP dialects over `Pipeline`, one file each. A gateway keeps no state, so several can run."""
