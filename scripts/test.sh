#!/bin/bash
# Runs the named kinds of test (unit, emulate, host, lives, hosts), all of them even if one fails.
. "$(dirname "$0")/lib.sh"

status=0
for kind; do
	case $kind in
	unit)
		CGO_ENABLED=1 go test -race ./... || status=1
		go test -C guest/userland ./... || status=1
		;;
	emulate)
		mapfile -t packages < <(tagged_packages emulate ./...)
		# Each waits much on one emulated CPU, so they all run at once.
		go test -p ${#packages[@]} -count=1 -timeout 30m -tags emulate -run '^TestEmulated' "${packages[@]}" || status=1
		;;
	host) scripts/host-test.sh || status=1 ;;
	lives | hosts) scripts/hosts.sh "$kind" || status=1 ;;
	*) die "no tests of the kind \"$kind\"" ;;
	esac
done
exit $status
