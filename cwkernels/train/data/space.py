"""Models that version 0.1 pickled name this module. `migrate_pickled_model` converts their attributes."""


class Space:
    pass
