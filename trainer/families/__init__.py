"""One module for each model family. catalog.py lists them."""
