"""From a call's arrays to a launch: finding plugins, choosing among them, and remembering that."""
