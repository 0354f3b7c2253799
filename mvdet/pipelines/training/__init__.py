"""The steps of `mvdet train`: choosing photos, completing their labels, mixing them, and fitting a method."""
