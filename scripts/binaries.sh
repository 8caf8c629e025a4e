#!/bin/bash
# Builds the programs in out/, and the disks that hold nothing else.
. "$(dirname "$0")/lib.sh"
lock binaries
umask 022

# compile OUTPUT LDFLAGS PACKAGE... builds under out/work, where Go skips what is
# up to date. A VCS stamp would change every program at every commit.
compile() { go build -buildvcs=false -o "$work/$1" -ldflags="$2" "${@:3}"; }

# program_disk NAME ITEM... makes a disk of programs, given as PATH=PROGRAM, and empty folders.
program_disk() {
	local name=$1 tree=$work/$1.tree item
	rm -rf "$tree"
	mkdir "$tree"
	for item in "${@:2}"; do
		if [[ $item == *=* ]]; then cp "$work/bin/${item#*=}" "$tree/${item%=*}"; else mkdir "$tree/$item"; fi
	done
	make_disk "$tree" "$name"
}

version=$(git describe --tags --always --dirty 2>/dev/null || echo unknown)
compile bin/ "-X main.version=$version -E main.start" ./cmd/bulkhead
compile bin/ '-s -w' ./cmd/bulkhead-{builder,dockerfile,emulate,guest,helper,image} ./bench/internal/load ./verify/internal/probe
# A go:debug line cannot set disablethp.
compile bin/ "-s -w -X runtime.godebugDefault=$(go list -f '{{.DefaultGODEBUG}}' ./cmd/bulkhead-vmm),disablethp=1" ./cmd/bulkhead-vmm
compile bin/ "-s -w -X runtime.godebugDefault=$(go list -f '{{.DefaultGODEBUG}}' ./cmd/bulkhead-gateway),disablethp=1" ./cmd/bulkhead-gateway
compile bin/ '-s -w -E main.start' ./bench/internal/echo

publish "$work/bin/bulkhead" "$out/bin/bulkhead"
publish "$work/bin/bulkhead-emulate" "$out/bin/bulkhead-emulate"
for program in bulkhead-{vmm,gateway,helper,image,dockerfile}; do publish "$work/bin/$program" "$assets/$program"; done
publish "$work/bin/probe" "$assets/bulkhead-probe"
go run ./cmd/internal/mkroots >"$work/bin/public-roots.pem"
program_disk agent.erofs init=bulkhead-guest builder=bulkhead-builder public-roots.pem=public-roots.pem dev proc lower disk root
program_disk bench.erofs echo=echo load=load dev
program_disk probe.erofs init=probe dev
