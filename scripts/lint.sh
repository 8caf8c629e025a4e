#!/bin/bash
# Runs go vet and golangci-lint on both modules, with every build tag.
# With --install, only installs golangci-lint.
. "$(dirname "$0")/lib.sh"

version=2.12.2
tools=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/golangci-lint-$version
linter=$tools/bin/golangci-lint
lock lint
if [ ! -x "$linter" ]; then
	say "Installing golangci-lint $version in $tools"
	rm -rf "$tools"
	# Building it takes minutes, so that is the second choice.
	{
		micromamba create -qy -p "$tools" --override-channels -c conda-forge "golangci-lint=$version" ||
			GOBIN=$tools/bin go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version"
	} </dev/null >"$work/lint.log" 2>&1 || die "$(tail -n 20 "$work/lint.log")"
fi
if [ "${1:-}" = --install ]; then exit; fi

status=0
for module in . guest/userland; do
	go vet -C $module -tags host,emulate ./... || status=1
	(cd $module && "$linter" run --allow-parallel-runners ./...) || status=1
done
exit $status
