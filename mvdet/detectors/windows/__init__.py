"""What HOG and k-fan share: a window for each class and view bin, slid over a pyramid."""
