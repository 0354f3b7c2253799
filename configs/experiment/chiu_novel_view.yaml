# @package _global_
# Chiu, Kaelbling and Lozano-Pérez, section 6.4. Needs data.photos, with outlines and viewpoints, and data.backgrounds.
method: kfan
study:
  name: novel_view
