#!/bin/bash
# Runs every fuzz target for FUZZTIME. PKG=./dir and RUN=regexp narrow them.
. "$(dirname "$0")/lib.sh"

read -ra patterns <<<"${PKG:-./...}"
# Each package's targets are listed before its closing line.
listing=$(go test -list '^Fuzz' "${patterns[@]}") || die "$listing"
status=0 targets=()
while read -r first package _; do
	case $first in
	Fuzz*) if [[ $first =~ ${RUN:-} ]]; then targets+=("$first"); fi ;;
	ok)
		for target in "${targets[@]}"; do
			say "$package $target"
			go test -run '^$' -fuzz "^$target\$" -fuzztime "${FUZZTIME:-30s}" "$package" </dev/null || status=1
		done
		targets=()
		;;
	esac
done <<<"$listing"
exit $status
