"""Dalal and Triggs' detector, one for each class and view bin."""
