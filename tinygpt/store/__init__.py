"""Object storage: its layout, the commit protocol and the tables."""
