"""Any of torchvision's detectors, on the same data."""
