"""The kinds of model file, and which one a command takes."""
