"""Feature extractors: pictures in; positions, scales and descriptors out."""
