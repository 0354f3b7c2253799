"""Render-and-compare: the pose of an exact part, refined until its rendering lies on the photo."""
