# Shared by the scripts in this folder, which all run from the top of the clone.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Debian leaves mkfs and its kin off an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/sbin
# Programs are static. With the same flags, every script shares what Go has compiled.
GOFLAGS="$(go env GOFLAGS 2>/dev/null || true) -trimpath"
export CGO_ENABLED=0 GOFLAGS
out=$PWD/out
assets=$out/lib/bulkhead
work=$out/work
busybox_cache=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/busybox
mkdir -p "$work"

say() { echo "$*" >&2; }

die() {
	say "$(basename "$0"): $*"
	exit 1
}

as_root() {
	if [ "$EUID" = 0 ]; then
		"$@"
	else
		command -v sudo >/dev/null || die "$1 needs root, and there is no sudo; run this as root"
		sudo "$@"
	fi
}

# lock NAME waits for, then holds, a lock until the script or subshell ends.
lock() {
	local fd
	exec {fd}>"$work/$1.lock"
	flock "$fd"
}

# digest prints a hash of its standard input.
digest() { sha256sum | cut -d' ' -f1; }

# is_current NAME KEY FILE... says whether the files exist and were made from KEY.
is_current() {
	local name=$1 key=$2 file
	shift 2
	for file; do [ -e "$file" ] || return 1; done
	[ "$(cat "$work/$name.key" 2>/dev/null)" = "$key" ]
}

mark_current() { echo "$2" >"$work/$1.key"; }

# publish FROM TO copies a file into place by rename, and only if it differs: the
# engine keys its caches on a file's identity, and a running program keeps its text.
publish() {
	if cmp -s "$1" "$2"; then return; fi
	mkdir -p "$(dirname "$2")"
	cp "$1" "$2.new.$$"
	mv -f "$2.new.$$" "$2"
}

# make_disk DIR NAME publishes a folder as an EROFS disk among the assets.
make_disk() {
	go run ./cmd/internal/mkdisk "$1" "$work/$2"
	publish "$work/$2" "$assets/$2"
}

# kvm_is_usable says whether sandboxes can run on this machine itself.
kvm_is_usable() {
	# Without these flags the answer is known, and needs no password for sudo.
	grep -qwE 'vmx|svm' /proc/cpuinfo && as_root "$out/bin/bulkhead" doctor >/dev/null 2>&1
}

# configured_mirror prints apt's Debian mirror. On Ubuntu there is none.
configured_mirror() {
	# shellcheck disable=SC2016 # apt expands it
	apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' |
		awk '/^https?:/ && !found++'
}

# python_with_pip prints the path of a Python that has pip. A version manager's shim is a
# script, and slow in the emulated host.
python_with_pip() {
	local candidate
	for candidate in /usr/bin/python3 python3; do
		if "$candidate" -m pip --version >/dev/null 2>&1; then
			"$candidate" -c 'import sys; print(sys.executable)'
			return
		fi
	done
	die "the tests of the Python SDKs need python3 and pip"
}
