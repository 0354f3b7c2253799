defaults:
  - detect_schema
  - quiet
  - _self_
  - preset: null
