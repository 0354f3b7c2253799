# kornia's upright SIFT.
name: sift
