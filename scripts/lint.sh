#!/bin/bash
# Runs go vet and golangci-lint on both modules, with every build tag, and actionlint on
# the workflows. With --install, only installs the linters.
. "$(dirname "$0")/lib.sh"

# install NAME VERSION PACKAGE prints the path of a linter.
install() {
	local tools=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/$1-$2
	if [ ! -x "$tools/bin/$1" ]; then
		say "Installing $1 $2 in $tools"
		rm -rf "$tools"
		# Building it takes minutes, so that is the second choice.
		{
			micromamba create -qy -p "$tools" --override-channels -c conda-forge "$1=$2" ||
				GOBIN=$tools/bin go install "$3@v$2"
		} </dev/null >"$work/lint.log" 2>&1 || die "$(tail -n 20 "$work/lint.log")"
	fi
	echo "$tools/bin/$1"
}

lock lint
linter=$(install golangci-lint 2.12.2 github.com/golangci/golangci-lint/v2/cmd/golangci-lint)
actionlint=$(install actionlint 1.7.12 github.com/rhysd/actionlint/cmd/actionlint)
if [ "${1:-}" = --install ]; then exit; fi

status=0
for module in . guest/userland; do
	go vet -C $module -tags host,emulate ./... || status=1
	(cd $module && "$linter" run --allow-parallel-runners ./...) || status=1
done
GOARCH=arm64 go vet ./virtio || status=1
for system in darwin windows; do GOOS=$system go build ./client || status=1; done
"$actionlint" .github/workflows/*.yml || status=1
exit $status
