# Sourced by ./run and ./test. `prepare FOLDER EXTRAS` installs the project into a virtual environment,
# unless that has been done since pyproject.toml last changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# pip is told to compile nothing, so the first import has to. Else every process would spend seconds parsing JAX.
unset PYTHONDONTWRITEBYTECODE

find_python() {
  local python
  for python in ${PYTHON:-python3 python3.11 python3.12 python3.13}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "tpu-serve needs Python 3.11 or later; install it, or set PYTHON to its path." >&2
  return 2
}

prepare() {
  local venv=$root/$1 extras=$2 wanted python
  wanted="$root $extras $(cksum <"$root/pyproject.toml")"
  [ "$(cat "$venv/installed" 2>/dev/null)" = "$wanted" ] && return

  python=$(find_python) || exit
  echo "Installing into $venv; this happens once." >&2
  "$python" -m venv --clear "$venv" >&2
  "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root${extras:+[$extras]}" >&2
  echo "$wanted" >"$venv/installed"
}
