"""Votes cast by the words of a k-means codebook: the paper's recipe."""
