"""Visibility: which face of which instance is nearest at each sample."""
