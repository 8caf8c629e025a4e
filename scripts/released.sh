#!/bin/bash
# Builds the first release from this clone's history, once, and prints where it is. What
# that release stores must open in every later one.
. "$(dirname "$0")/lib.sh"
lock released

commit=8a96f8d
tree=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/released-$commit
if [ ! -e "$tree/built" ]; then
	say "Building $commit in $tree (minutes, once)"
	rm -rf "$tree"
	mkdir -p "$tree"
	git archive $commit | tar -C "$tree" -xf - || die "this clone lacks $commit; run \"git fetch --unshallow\""
	env -u KERNEL make -C "$tree" build >&2
	touch "$tree/built"
fi
echo "$tree/out"
