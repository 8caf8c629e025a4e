#!/bin/bash
# Runs "bulkhead bench" with these arguments, on this machine's KVM if that is
# usable, and otherwise on the emulated host's instruction clock.
. "$(dirname "$0")/lib.sh"

if kvm_is_usable; then
	as_root "$out/bin/bulkhead" bench "$@"
	exit
fi
say "This machine cannot run sandboxes itself (see \"out/bin/bulkhead doctor\"), so this counts instructions on the emulated host"
# The emulated host's view of this machine's files is slow, so all is put in memory.
# shellcheck disable=SC2016 # the inner shell expands these
exec "$out/bin/bulkhead-emulate" --icount -- bash -ec '
	mkdir /run/bench && mount -t tmpfs -o size=75% tmpfs /run/bench
	cp -r "$0"/{bin,lib} /run/bench
	exec /run/bench/bin/bulkhead --state /run/bench/state bench "$@"' "$out" "$@"
