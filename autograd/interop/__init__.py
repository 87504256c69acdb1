"""NumPy's functions on tensors, with NumPy's meaning and with gradients."""
