# Things in any orientation.
elevation: [-90, 90]
roll: [-180, 180]
level: 0
