"""The public calls, plans, tuning and the command."""
