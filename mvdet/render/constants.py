"""The numbers that define the picture, shared by the tensor code and the fused kernel."""

OPAQUE = 0.99
"""A surface at least this opaque hides what is behind it."""
INVISIBLE = 0.02
"""A surface less opaque than this is a hole."""
EDGE_SLACK = 5e-4
"""Pixels by which faces overlap, so that rounding opens no cracks between them."""
FRONT_BIAS = 1 + 2e-5
"""Of two coincident faces, the one whose front is seen wins: exporters write two-sided walls that way."""
SKY = 0.45
"""Ambient light is this much stronger on a face that looks up, and weaker on one that looks down."""
GLASS_GLOSS = 0.9
"""The least gloss of glass."""
HIGHLIGHT = 0.025
"""The strength of a polished surface's highlights."""
MIRROR_HEAD_ON, MIRROR_GRAZING = 0.08, 0.6
"""The share of the environment that a polished surface reflects head-on, and what a grazing view adds."""
TINY = 1e-30

FACE_BITS = 23
"""A primitive id is an instance's slot, shifted by this many bits, and the index of a face within its mesh."""
FACE_MASK = (1 << FACE_BITS) - 1
ID_MASK = (1 << 31) - 1
MAX_INSTANCE_COUNT = (ID_MASK >> FACE_BITS) + 1
