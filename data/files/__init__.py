"""This package turns bytes into rows: it finds data files, and reads each kind of them in chunks."""
