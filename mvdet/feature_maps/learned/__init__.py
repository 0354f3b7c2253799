"""Votes cast by a small network from dense features: the default recipe."""
