"""Training the vote network on frozen features, and the detector that needs no meshes."""
