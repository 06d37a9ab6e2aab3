"""Small objects in large pictures: where the tiles lie, and how their objects become those of one picture."""
