#!/bin/bash
# Tests on other kinds of host than the usual emulated one, two at a time.
#
#   lives   a sandbox's short life on Intel and on Linux 6.1
#   hosts   the vmm tests and the main end-to-end tests on each kind, and then what
#           takes more than one host or release
. "$(dirname "$0")/lib.sh"

life='TestShortLife'
main="$life|TestHost.*|TestGuestGetsItsCPUModel|TestForksCarryOnApart|TestRestoresSurviveLoad|TestPauseRollbackAndSuspend"
main+='|TestDoctorGoesThroughALifeAndTellsNoSecret'

# Ubuntu's apt knows no Debian mirror, and debootstrap does.
if [ -z "${DEBIAN_MIRROR:-}$(configured_mirror)" ]; then
	DEBIAN_MIRROR=$(sed -n 's/^DEF_MIRROR="\(.*\)"$/\1/p' /usr/sbin/debootstrap)
	export DEBIAN_MIRROR
fi

status=0 running=0
await_one() {
	wait -n || status=1
	running=$((running - 1))
}

# on FLAGS PACKAGES TESTS starts one host's tests, once there is room.
on() {
	if [ $running = 2 ]; then await_one; fi
	EMULATE=$1 PKG=$2 RUN="^($3)\$" HOSTS=1 scripts/host-test.sh 2>&1 | sed -u "s/\$/  [$1]/" &
	running=$((running + 1))
}

case $1 in
lives)
	on '--cpu intel' ./tests $life
	on '--linux 6.1' ./tests $life
	;;
hosts)
	export BULKHEAD_FULL=1
	on '--cpu intel --cpus 2' './vmm ./tests' "$main"
	for linux in 6.1 6.12 backports; do on "--linux $linux" './vmm ./tests' "$main"; done
	for linux in 6.1 backports; do on "--cpu intel --linux $linux" './vmm ./tests' "$life|TestHost.*"; done
	on '--cpu intel --cpus 2 --smt' ./tests TestSandboxesGetWholeCoresWhereThereIsSMT
	;;
esac
while [ $running != 0 ]; do await_one; done

if [ "$1" = hosts ]; then
	BULKHEAD_RELEASED=$(scripts/released.sh) BULKHEAD_BUILT=$out go test -count=1 -parallel 2 -timeout 2h -tags emulate ./tests/hosts || status=1
fi
exit $status
