"""Cameras, viewpoints, homographies, shape matching and pose solvers."""
