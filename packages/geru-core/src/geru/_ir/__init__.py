"""The arithmetic of every call, written once over a few primitives. A backend supplies a table of those."""
