defaults:
  - eval_schema
  - quiet
  - _self_
