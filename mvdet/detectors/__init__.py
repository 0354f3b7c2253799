"""Detectors that Lightning trains, and the data module that mixes real, virtual and rendered pictures."""
