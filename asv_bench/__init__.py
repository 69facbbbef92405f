"""Benchmarks: `suite` is what asv tracks, and `compare` sets the same cases against other libraries."""
