"""One module for each norm that ships."""
