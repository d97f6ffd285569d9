"""Qwen-Image-Edit, and its Plus releases."""
