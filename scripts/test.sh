#!/bin/bash
# usage: test.sh [full] KIND...
#
# Runs these kinds of test in one pool, all of them even if one fails.
#
#   unit      what needs no root or KVM, with -race
#   emulate   what starts emulated hosts of its own
#   host      what runs as root; see host-test.sh
#   lives     a sandbox's short life on Intel and on Linux 6.1
#   hosts     the vmm tests and the main end-to-end tests on each kind of host, and
#             what takes more than one host or release
. "$(dirname "$0")/lib.sh"

# Ubuntu's apt knows no Debian mirror, and debootstrap does.
if [[ " $* " =~ \ (lives|hosts)\  && -z "${DEBIAN_MIRROR:-}$(configured_mirror)" ]]; then
	DEBIAN_MIRROR=$(sed -n 's/^DEF_MIRROR="\(.*\)"$/\1/p' /usr/sbin/debootstrap)
	export DEBIAN_MIRROR
fi
if [[ " $* " == *" hosts "* ]]; then
	BULKHEAD_RELEASED=$(scripts/released.sh)
	export BULKHEAD_RELEASED
fi

go build -buildvcs=false -o "$work/bin/" ./cmd/internal/runtests
exec "$work/bin/runtests" "$@"
