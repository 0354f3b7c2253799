"""Visibility, shading, scene composition and built-in shapes."""
