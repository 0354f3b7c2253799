"""One reader for each annotation format. `mvdet.io.sets` chooses among them."""
