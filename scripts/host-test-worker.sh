#!/bin/bash
# usage: host-test-worker.sh TIME_LIMIT QUEUE NAME
#
# Runs jobs for host-test.sh until none is left; several hosts share one queue.
# A job is a folder. Its file "spec" has three lines: the package, its test binary
# and a pattern. The worker adds "claim", then "log", then "result".
set -u
limit=$1 queue=$2 name=$3

# The beat shows that this host is alive. It starts no process, since tests count them.
(while echo >"$queue/$name.beat"; do read -rt 10; done <> <(:)) >/dev/null 2>&1 &
trap 'kill $!' EXIT

for job in "$queue"/*/; do
	# Making a link is atomic across hosts, as the share is one real folder.
	ln -s "$name" "$job/claim" 2>/dev/null || continue
	{ read -r package && read -r binary && read -r pattern; } <"$job/spec"
	SECONDS=0
	(cd "$package" && exec "$binary" -test.v -test.timeout "$limit" -test.run "$pattern") >"$job/log" 2>&1
	code=$?
	echo "$code $SECONDS" >"$job/result"
	if [ $code = 0 ]; then verdict=pass; else verdict=FAIL; fi
	if [ "$package" = ./tests ]; then package+=" ${pattern//[$^]/}"; fi
	echo "    $verdict $package (${SECONDS}s)" >&2
done
