# Sourced by `demo` and `test`: goes to the project's root, and installs the extras in $extras into .venv.
cd "$(dirname "$0")/.."
if driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
  if [ "${driver%%.*}" -ge 580 ]; then extras+=,gpu; else extras+=,gpu-cu12; fi
fi
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
installed=".venv/installed-$extras"
if ! cmp -s setup.cfg "$installed"; then
  echo "Installing .[$extras] into .venv; the first time takes some minutes." >&2
  .venv/bin/python -m pip install --quiet --editable ".[$extras]"
  cp setup.cfg "$installed"
fi
export PATH="$PWD/.venv/bin:$PATH"
