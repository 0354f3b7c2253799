defaults:
  - train_schema
  - quiet
  - _self_
  - features: dino
  - views: upright
  - preset: null
  - experiment: null
