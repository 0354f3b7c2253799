"""Optimisers and CUDA graph capture for training."""
