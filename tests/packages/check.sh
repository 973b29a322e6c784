#!/usr/bin/env bash
# Installs bitlean outside the checkout in each way that is named, and tries it there.
# Usage: check.sh PYTHON [no-torch] [wheel] [git] [no-compiler]
# PYTHON must have the test extra, and the tools that build bitlean.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
shift
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
export BITLEAN_CACHE="$work/cache"

# The new environment borrows PYTHON's packages, but not its editable bitlean.
"$python" -m venv --without-pip env
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -c "$packages" >"$(env/bin/python -c "$packages")/borrowed.pth"
install() { env/bin/python -m pip install --quiet --no-deps --ignore-installed --no-cache-dir "$@"; }

for way in "$@"; do
  rm -rf env/lib/*/site-packages/bitlean*
  flags=(--native --commands)
  case $way in
    no-torch)
      # As make install builds it, so that nothing is compiled again.
      PATH="$(dirname "$python"):$PATH" BITLEAN_SETS=host "$python" -m pip wheel --quiet --no-deps \
        --no-build-isolation --wheel-dir own "$checkout"
      "$python" -m venv --without-pip bare
      "$python" -m pip --python bare/bin/python install --quiet --no-compile "$(echo own/*.whl)[gguf,serve]"
      bare/bin/python "$checkout/tests/packages/engine_smoke.py"
      continue ;;
    wheel)
      "$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
      install dist/bitlean-*-py3-none-*.whl ;;
    git) install "git+file://$checkout" ;;
    no-compiler)
      CXX=/nonexistent install "git+file://$checkout"
      flags=(--reference) ;;
    *) echo "there is no way called $way" >&2; exit 2 ;;
  esac
  env/bin/python "$checkout/tests/packages/smoke.py" "${flags[@]}"
done
