#!/bin/bash
# Runs go vet and golangci-lint on both modules, with every build tag.
# With --install, only fetches and builds golangci-lint.
. "$(dirname "$0")/lib.sh"

version=v2.12.0
tools=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/golangci-lint-$version
linter=$tools/golangci-lint
lock lint
if [ ! -x "$linter" ]; then
	say "Installing golangci-lint $version in $tools"
	GOBIN=$tools go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$version" 2>"$work/lint.log" ||
		die "$(tail -n 20 "$work/lint.log")"
fi
if [ "${1:-}" = --install ]; then exit; fi

status=0
for module in . guest/userland; do
	go vet -C $module -tags host,emulate ./... || status=1
	(cd $module && "$linter" run --allow-parallel-runners ./...) || status=1
done
exit $status
