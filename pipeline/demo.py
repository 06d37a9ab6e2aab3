"""The bundled demo checkpoint, known by its hash. `scripts/make_demo.py` rewrites this value."""

SHA256 = "0000000000000000000000000000000000000000000000000000000000000000"
