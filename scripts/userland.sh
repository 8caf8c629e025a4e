#!/bin/bash
# Builds the default root, root.erofs, from the module in guest/userland.
. "$(dirname "$0")/lib.sh"
lock userland
umask 022

# makebb recompiles everything each time, so its result is kept by content.
key=$({
	go version
	cat scripts/userland.sh
	find guest/userland -type f ! -name '*_test.go' ! -name '*.md' -print0 | sort -z | xargs -0 sha256sum
} | digest)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/userland
busybox=$cache/$key

commands() { go list -C guest/userland tool ./cmd/... | grep -v /makebb$; }

if [ ! -e "$busybox" ]; then
	say "Building the default root's commands (about a minute, once)"
	mapfile -t packages < <(commands)
	go tool -C guest/userland makebb -o "$work/bb" "${packages[@]}" >"$work/userland.log" 2>&1 ||
		die "$(cat "$work/userland.log")"
	publish "$work/bb" "$busybox"
fi

key=$({ echo "$key"; cat internal/storage/erofs/*.go cmd/internal/mkdisk/*.go; } | digest)
if is_current userland "$key" "$assets/root.erofs"; then exit; fi

tree=$work/root.tree
rm -rf "$tree"
mkdir -p "$tree"/{dev,etc,home,mnt,proc,root,run,sys,tmp,usr/bin,usr/local/bin,var/tmp}
chmod 1777 "$tree"/{tmp,var/tmp}
chmod 700 "$tree/root"
ln -s usr/bin "$tree/bin"
install -m 755 "$busybox" "$tree/usr/bin/bb"
commands | while read -r package; do ln -s bb "$tree/usr/bin/${package##*/}"; done
ln -s usr/bin "$tree/sbin"
ln -s bin "$tree/usr/sbin"
ln -s ../run "$tree/var/run"
ln -s ../proc/self/mounts "$tree/etc/mtab"
# These are the shell's builtins, for callers that are not a shell.
for name in [ kill printf test; do
	printf '#!/bin/sh\n%s "$@"\n' "$name" >"$tree/usr/bin/$name"
	chmod 755 "$tree/usr/bin/$name"
done
printf '127.0.0.1 localhost\n::1 localhost\n' >"$tree/etc/hosts"
printf 'NAME=Bulkhead\nID=bulkhead\nPRETTY_NAME="Bulkhead (u-root)"\n' >"$tree/etc/os-release"
cat >"$tree/etc/passwd" <<'END'
root:x:0:0:root:/root:/bin/sh
nobody:x:65534:65534:nobody:/nonexistent:/bin/false
END
cat >"$tree/etc/group" <<'END'
root:x:0:
nobody:x:65534:
END
make_disk "$tree" root.erofs
mark_current userland "$key"
