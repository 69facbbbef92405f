"""Random large calls, each checked and timed against the memory roof, to find those on which geru is slow."""
