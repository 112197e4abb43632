"""`baton bench`, `profile`, `simulate` and `tune`: their flags, files and output."""
