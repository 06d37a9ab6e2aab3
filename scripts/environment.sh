# Sourced by `demo` and `test`: goes to the project's root, and installs the extras in $extras into .venv.
# It adds the GPU extra that fits this machine, and leaves its name in $gpu. If none fits, all runs on the CPU.
cd "$(dirname "$0")/.."
if [ ! -x .venv/bin/python ]; then
  python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("This needs Python 3.10 or later. Set PYTHON to one.")'
  case $("$python" -c 'from pipeline.environment import gpu_extra; print(gpu_extra())') in
    gpu-system*) "$python" -m venv --system-site-packages .venv ;;  # to see the system's TensorRT
    *) "$python" -m venv .venv ;;
  esac
fi
export PATH="$PWD/.venv/bin:$PATH"

gpu=$(python -m scripts.choose_extra)
if [ -n "$gpu" ]; then
  extras+=,$gpu
else
  export CUDA_VISIBLE_DEVICES=
fi

installed=".venv/installed-$extras"
if ! cmp -s setup.cfg "$installed"; then
  echo "Installing .[$extras] into .venv; the first time takes some minutes." >&2
  python -m pip install --quiet --editable ".[$extras]"
  # These would bring a second OpenCV. setup.py leaves Ultralytics out beside a system's own.
  if python -c 'from pipeline.environment import providers; raise SystemExit(providers("ultralytics") is not None)'; then
    python -m pip install --quiet --no-deps "ultralytics>=8.4"
  fi
  if [[ $extras == dev* ]]; then
    python -m pip install --quiet --no-deps "trackers>=2.6" "trackeval>=1.3"
  fi
  cp setup.cfg "$installed"
fi
