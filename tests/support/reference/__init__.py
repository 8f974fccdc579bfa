"""What the native code must compute, in plain float64 NumPy that shares nothing with it."""
