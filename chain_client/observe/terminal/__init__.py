"""`train` on a terminal: what the screen shows, and the care of the terminal itself."""
