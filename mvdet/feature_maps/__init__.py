"""3D Feature Maps, after Liebelt, Schmid and Schertler."""
