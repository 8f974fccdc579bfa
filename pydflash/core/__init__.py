"""Argument checks, devices and text files, for all other packages."""
