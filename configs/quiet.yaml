# A command writes to its `out` alone, so Hydra keeps no folder or log of its own.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    # A sweep always writes multirun.yaml here. `launch` sets the variable to a temporary directory.
    dir: ${oc.env:MVDET_SWEEP_DIRECTORY}
    subdir: .
