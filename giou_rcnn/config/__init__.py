"""The settings: their defaults, files, overrides, checks and roles."""
