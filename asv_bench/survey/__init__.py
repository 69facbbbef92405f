"""Every feature through every interface, checked and timed against the obvious NumPy or torch code."""
