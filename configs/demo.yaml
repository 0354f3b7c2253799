defaults:
  - demo_schema
  - quiet
  - _self_
