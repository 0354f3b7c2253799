# @package _global_
# Chiu, Kaelbling and Lozano-Pérez, section 6.5. Needs data.photos, with outlines and viewpoints, and data.backgrounds.
method: kfan
study:
  name: multi_view
  azimuths: [0.0, 45.0, 90.0, 135.0, 180.0, 225.0, 270.0, 315.0]
  real: [1, 3]
  tests: 120
