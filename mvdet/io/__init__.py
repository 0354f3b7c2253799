"""Photos, meshes, annotations and model folders, to and from typed records."""
