# @package _global_
# Chiu, Kaelbling and Lozano-Pérez, section 3: one primitive for all parts, adjusted by eq. 2 alone.
method: potemkin
potemkin_fit:
  variant: basic
  steps: 0
