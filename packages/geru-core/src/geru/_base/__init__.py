"""Errors, the log, locks, caches and types. It imports nothing else of geru."""
