"""A reader for each kind of source. `sources.read_samples` selects one."""
