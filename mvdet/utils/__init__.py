"""General utilities, with no knowledge of detection or rendering."""
