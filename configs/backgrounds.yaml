defaults:
  - backgrounds_schema
  - quiet
  - features: dino
  - _self_
