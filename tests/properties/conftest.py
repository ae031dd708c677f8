from hypothesis import settings

# The same examples in every run, with no time limit and no database of examples on disk.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
