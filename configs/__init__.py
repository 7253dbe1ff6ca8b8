"""The typed schema, its loader, the error type for users' mistakes, and the YAML recipes."""
