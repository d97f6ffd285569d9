"""A job as people see it: one page, in a file or live."""
