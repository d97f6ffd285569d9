"""Full-size models of further families. Each file here has a dictionary `MODELS`, like that of ../models.py."""
