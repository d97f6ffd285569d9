"""The ways in: each a thin caller of the supervisor."""
