"""What each operation is, and the rules that follow from that. It sees layouts, and no arrays."""
