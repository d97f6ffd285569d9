"""Full-size models of further families. Each file here has a dictionary `MODELS`, as tests/support/card/models.py has."""
