#!/bin/sh
# Installs Windows Python in FOLDER, with the packages that Lahar needs, for Wine to run.
#
#   windows.sh FOLDER PYTHON      PYTHON is this machine's, with Lahar installed
set -eu

folder=$1
python=$2
sh scripts/setup.sh conda "$folder" --platform win-64 python=3.12

# pip would judge markers by this machine, and so miss colorama and the like.
needs=$("$python" -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], "colorama")')
"$python" -m pip install --quiet --disable-pip-version-check -c constraints.txt --no-compile \
    --platform win_amd64 --python-version 3.12 --only-binary :all: \
    --target "$folder/Lib/site-packages" $needs

# Libraries that are written in Rust need ProcessPrng, which Wine 8 lacks. It has an equal.
echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" >"$folder/random.def"
x86_64-w64-mingw32-ld --shared --entry 0 -o "$folder/bcryptprimitives.dll" "$folder/random.def"
