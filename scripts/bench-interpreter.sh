#!/bin/bash
# Makes a template of the image from fixture-interpreter.sh, and runs the benchmark's group
# "interpreter" on it with these arguments. The clock is chosen as in bench.sh.
. "$(dirname "$0")/lib.sh"

recipe() { python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1" <templates/code-interpreter-v1/template.json; }
image=$(cat "$out/fixtures/interpreter/registry")/interpreter:test

# shellcheck disable=SC2016 # the inner shell expands these
measure='
	out=$0 image=$1 cpus=$2 memory=$3 start=$4 ready=$5
	shift 5
	mkdir -p /run/bench && mount -t tmpfs -o size=75%,mode=755 tmpfs /run/bench
	mkdir -m 700 /run/bench/state
	cp -r "$out"/{bin,lib} /run/bench
	cp -r "$out/fixtures/interpreter/images" /run/bench/state
	bulkhead=(/run/bench/bin/bulkhead --state /run/bench/state)
	"${bulkhead[@]}" template create interpreter --image "$image" --cpus "$cpus" --memory "$memory" --start "$start" --ready "$ready"
	exec "${bulkhead[@]}" bench --only "^interpreter$" --interpreter interpreter "$@"'
arguments=("$out" "$image" "$(recipe cpus)" "$(recipe memory)" "$(recipe start)" "$(recipe ready)")

if kvm_is_usable; then
	as_root unshare --mount bash -ec "$measure" "${arguments[@]}" "$@"
	exit
fi
say "This machine cannot run sandboxes itself, so this counts instructions on the emulated host"
exec "$out/bin/bulkhead-emulate" --icount --memory 8G -- bash -ec "
	modprobe -a nf_tables nfnetlink_log nft_log nft_tproxy nft_reject_inet $measure" "${arguments[@]}" --guest-timeout 5s --retries 20 "$@"
