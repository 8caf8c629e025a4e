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

# small_pages PACKAGE prints the flag that keeps huge pages out of its heap, since each takes
# milliseconds to clear. A go:debug line cannot set this.
small_pages() { echo "-X runtime.godebugDefault=$(go list -f '{{.DefaultGODEBUG}}' "$1"),disablethp=1"; }

version=$(git describe --tags --always --dirty 2>/dev/null || echo unknown)
cli=$(go list ./cmd/internal/cli)
for program in ./cmd/bulkhead{,-daemon}; do compile bin/ "-X $cli.Version=$version -E $cli.start $(small_pages "$program")" "$program"; done
compile bin/ '-s -w' ./cmd/bulkhead-{builder,dockerfile,emulate,guest,helper,image} ./bench/internal/load ./verify/internal/probe
for program in ./cmd/bulkhead-{vmm,gateway}; do compile bin/ "-s -w $(small_pages "$program")" "$program"; done
compile bin/ '-s -w -E main.start' ./bench/internal/echo

publish "$work/bin/bulkhead" "$out/bin/bulkhead"
publish "$work/bin/bulkhead-emulate" "$out/bin/bulkhead-emulate"
for program in bulkhead-{daemon,vmm,gateway,helper,image,dockerfile}; do publish "$work/bin/$program" "$assets/$program"; done
publish "$work/bin/probe" "$assets/bulkhead-probe"
go run ./cmd/internal/mkroots >"$work/bin/public-roots.pem"
program_disk agent.erofs init=bulkhead-guest builder=bulkhead-builder public-roots.pem=public-roots.pem dev proc lower disk root
program_disk bench.erofs echo=echo load=load dev
program_disk probe.erofs init=probe dev
