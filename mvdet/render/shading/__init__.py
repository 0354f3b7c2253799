"""Deferred shading as pointwise tensor code, one tensor to a component, which `torch.compile` fuses."""
