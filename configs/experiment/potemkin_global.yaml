# @package _global_
# The baseline of Chiu, Kaelbling and Lozano-Pérez, section 6.4: one homography for the whole object.
method: potemkin
potemkin_fit:
  variant: global
  symmetric: false
