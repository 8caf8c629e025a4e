#!/bin/bash
# Runs every fuzz target for FUZZTIME, five minutes by default, each on one CPU.
# JOBS says how many at once. PKG=./dir and RUN=regexp narrow them.
. "$(dirname "$0")/lib.sh"

jobs=${JOBS:-$(nproc)}
[[ $jobs =~ ^[1-9][0-9]{0,2}$ ]] || die "JOBS must be a number from 1 to 999"

# fuzz FOLDER TARGET prints one line, or all the output of a failure.
fuzz() {
	local log
	if log=$(go test -C "$1" -run '^$' -fuzz "^$2\$" -parallel 1 -fuzztime "${FUZZTIME:-5m}" -fuzzminimizetime 2s . 2>&1 </dev/null); then
		printf 'ok  \t%s %s\t%s\n' "$1" "$2" "$(grep -o 'execs: [0-9]*' <<<"$log" | tail -n 1)"
	else
		printf '%s\nFAIL\t%s %s\n' "$log" "$1" "$2"
		return 1
	fi
}
export -f fuzz

read -ra folders <<<"${PKG:-.}"
targets=$(grep -rHo --include='*_test.go' --exclude-dir=out '^func Fuzz\w*' "${folders[@]%/...}" |
	sed 's|/[^/]*:func | |' | sort | grep -P -- "${RUN:-}") || die "no fuzz target matches"
xargs -L 1 -P "$jobs" bash -c 'fuzz "$@"' fuzz <<<"$targets" || exit 1
