"""What asv tracks. Lower is better, so every figure is in seconds."""
