"""The recipe: its schema, how it is read, and what may change on resume."""
