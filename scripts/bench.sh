#!/bin/bash
# Runs "bulkhead bench" with these arguments, on this machine's KVM if that is
# usable, and otherwise on the emulated host's instruction clock. There:
#
#   EMULATE='--linux 6.1'   more flags for bulkhead-emulate
#   STATE=/scratch/state    a state folder on ext4, and not in memory
. "$(dirname "$0")/lib.sh"

if kvm_is_usable; then
	as_root "$out/bin/bulkhead" bench "$@"
	exit
fi
say "This machine cannot run sandboxes itself (see \"out/bin/bulkhead doctor\"), so this counts instructions on the emulated host"
# QEMU hangs a guest there now and then, so each step gets little time and a group
# can start again. The host's view of this machine's files is slow, so ours are put
# in memory, and the round that is not counted caches the rest.
read -ra flags <<<"${EMULATE:-}"
# shellcheck disable=SC2016 # the inner shell expands these
exec "$out/bin/bulkhead-emulate" --icount --memory 8G "${flags[@]}" -- bash -ec '
	mkdir /run/bench && mount -t tmpfs -o size=75% tmpfs /run/bench
	cp -r "$0"/{bin,lib} /run/bench
	modprobe -a vhost_vsock vhost_net nf_tables nfnetlink_log nft_log nft_tproxy nft_reject_inet
	exec /run/bench/bin/bulkhead --state "${STATE:-/run/bench/state}" bench --guest-timeout 5s --retries 20 "$@"' "$out" "$@"
