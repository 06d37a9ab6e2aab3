"""The bundled demo checkpoint, known by its hash. `scripts/make_demo.py` rewrites this value."""

SHA256 = "708e24e784c92068a4ea94883e65ebe3b6b325295a5cbe2c3b402b3d74d31689"
