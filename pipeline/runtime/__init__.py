"""Running a model. Imports neither `export` nor `build`, and never torch."""
