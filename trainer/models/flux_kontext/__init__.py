"""Flux.1 Kontext."""
