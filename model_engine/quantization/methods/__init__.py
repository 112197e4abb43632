"""A linear method for each stored format. It reads a rank's part of a matrix into a form that the back ends know."""
