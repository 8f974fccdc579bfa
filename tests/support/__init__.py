"""Tiny models, NumPy references and scripted drafters, for the tests to share."""
