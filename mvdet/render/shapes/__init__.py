"""Parametric meshes, for the demo, the tests and distractors."""
