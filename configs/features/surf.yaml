# Fast-Hessian keypoints with upright 128-d SURF. SURF is patented in some countries.
name: surf
