defaults:
  - synth_schema
  - quiet
  - _self_
  - views: upright
