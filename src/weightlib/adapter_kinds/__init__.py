"""The kinds of adapter, one to a file. They are written as any plugin is, with public names alone."""
