"""Errors, limits, files, devices and the versions of stored formats. Nothing here is public."""
