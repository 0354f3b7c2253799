# Things on a table, from any direction above it.
elevation: [0, 90]
roll: [-180, 180]
level: 0
