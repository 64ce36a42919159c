#!/bin/sh
# Has the first release write the generated files of this folder: sh write.sh PYTHON
# They stand for what users have on their disks, so a failing test is no reason to run this.
set -eu
python=$(command -v "$1")
case $python in /*) ;; *) python=$PWD/$python ;; esac
cd "$(dirname "$0")"
release=$(mktemp -d)
trap 'rm -r "$release"' EXIT
git -C ../../.. archive 33f2e00 | tar -x -C "$release"
export PYTHONPATH="$release/src:$release/tests" LAHAR_CACHE="$release/cache"
rm -rf model run throwaway.key

"$python" -c "
from support.models import tiny_checkpoint
sizes = dict(num_hidden_layers=2, hidden_size=32, intermediate_size=32, num_attention_heads=2)
tiny_checkpoint('model', dtype='F16', num_key_value_heads=1, **sizes)"
"$python" interface.py > interface.json
"$python" script.py model > results.json
"$python" -m lahar graph model -o model.json
"$python" -m lahar run model "What is a lahar?" -n 6 --temperature 0 --workers 2 --out run --json > run.json
rm run/report.html run/trace.json run/graph.dot
"$python" -m lahar keygen -o throwaway.key
"$python" -c "
import json
from lahar.protocol.keys import find_key
key = find_key('throwaway.key')
print(json.dumps([key.listener.public.decode(), key.caller.public.decode()]))" > public-keys.json
