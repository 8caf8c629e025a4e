#!/bin/bash
# Runs the shell command CMD in a sandbox, on this machine's KVM if that is usable.
. "$(dirname "$0")/lib.sh"

sandbox=("$out/bin/bulkhead" run -- sh -c "${CMD:-uname -a}")
if kvm_is_usable; then
	as_root "${sandbox[@]}"
else
	say "This machine cannot run sandboxes itself (see \"out/bin/bulkhead doctor\"), so this runs on the slower emulated host"
	BULKHEAD_GUEST_TIMEOUT=${BULKHEAD_GUEST_TIMEOUT:-5m} exec "$out/bin/bulkhead-emulate" -- "${sandbox[@]}"
fi
