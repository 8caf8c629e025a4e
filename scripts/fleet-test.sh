#!/bin/bash
# Runs the tests of the chart, as root in namespaces of their own. Each takes two cores. RUN narrows them.
. "$(dirname "$0")/lib.sh"

scripts/kubernetes.sh
go test -c -tags emulate -o "$work/bin/fleet.test" ./tests/fleet
cd tests/fleet
as_root env "BULKHEAD_BUILT=$out" "PATH=$PATH" "$work/bin/fleet.test" -test.v -test.timeout 2h -test.run "${RUN:-}"
