"""`mvdet synth`: labelled pictures from meshes and from photos, on disk or in a training loop."""
