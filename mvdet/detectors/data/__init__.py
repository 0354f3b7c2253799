"""Labelled pictures for training, from photos, Potemkin views and meshes."""
