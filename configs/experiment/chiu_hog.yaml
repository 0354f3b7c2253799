# @package _global_
# Chiu, Kaelbling and Lozano-Pérez, section 6.6. Needs data.photos, data.split and data.validation, the split to test on.
method: hog
study:
  name: hog
