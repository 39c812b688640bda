"""How ranks meet and share the work."""
