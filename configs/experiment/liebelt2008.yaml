# @package _global_
# Liebelt, Schmid and Schertler, CVPR 2008, as written. Table 1 and K = 2000 are CodebookSettings' defaults.
defaults:
  - override /features: surf

method: feature_maps
feature_maps:
  voter: codebook
  codebook:
    views_per_class: null  # the whole grid for every mesh: 26,244 varied pictures each
  search:
    refinements: 0
