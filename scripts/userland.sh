#!/bin/bash
# Builds the default root, root.erofs, from a static BusyBox and guest/userland.
. "$(dirname "$0")/lib.sh"
lock userland
umask 022

# u-root's commands, in two programs: the network's libraries are slow to start.
plain=(comm free nohup printenv realpath shasum truncate)
networked=(netcat wget)
# BusyBox loses these applets. Its own TLS verifies no certificate, and u-root's free,
# realpath and truncate take the usual options. Any other name is BusyBox's if it has it.
unwanted=(ssl_client wget free realpath truncate)

busybox=$(scripts/busybox.sh)
key=$({
	go version
	sha256sum <"$busybox"
	cat scripts/userland.sh internal/storage/erofs/*.go cmd/internal/mkdisk/*.go
	find guest/userland -type f ! -name '*_test.go' -print0 | sort -z | xargs -0 sha256sum
} | digest)
if is_current userland "$key" "$assets/root.erofs"; then exit; fi

tree=$work/root.tree
rm -rf "$tree"
cp -R guest/userland/root "$tree"
chmod -R u=rwX,go=rX "$tree"
mkdir -p "$tree"/{dev,home,mnt,proc,root,run,sys,tmp,usr/lib/u-root,usr/local/bin,var/tmp}
chmod 1777 "$tree"/{tmp,var/tmp}
chmod 700 "$tree/root"
ln -s usr/bin "$tree/bin"
ln -s usr/bin "$tree/sbin"
ln -s bin "$tree/usr/sbin"
ln -s ../run "$tree/var/run"
ln -s ../proc/self/mounts "$tree/etc/mtab"

# offer NAME TARGET makes a command, unless the root has one of that name.
offer() { [ -e "$tree/usr/bin/$1" ] || ln -s "$2" "$tree/usr/bin/$1"; }

# BusyBox lies outside /bin, so that a user who copies another one there replaces only a link.
go build -C guest/userland -buildvcs=false -o "$work/bin/" ./prepare
applets=$("$work/bin/prepare" "$busybox" "$tree/usr/lib/busybox" "${unwanted[@]}" 2>&1) ||
	die "$applets; name a static BusyBox, such as the one in the package busybox-static, with BUSYBOX=FILE"
while read -r applet; do offer "$applet" ../lib/busybox; done <<<"$applets"

# add_uroot PROGRAM COMMAND... makes one program of u-root's commands.
add_uroot() {
	local program=$1 built name
	shift
	# makebb recompiles everything each time, so its result is kept by content.
	built=${XDG_CACHE_HOME:-$HOME/.cache}/bulkhead/userland/$({ go version; echo "$@"; cat guest/userland/go.{mod,sum}; } | digest)
	if [ ! -e "$built" ]; then
		say "Building u-root's $* (under a minute, once)"
		go tool -C guest/userland makebb -o "$work/bb" "${@/#/github.com/u-root/u-root/cmds/core/}" >"$work/userland.log" 2>&1 ||
			die "$(cat "$work/userland.log")"
		publish "$work/bb" "$built"
	fi
	install -m 755 "$built" "$tree/usr/lib/u-root/$program"
	for name; do
		ln -s "$program" "$tree/usr/lib/u-root/$name"
		offer "$name" "../lib/u-root/$name"
	done
}
add_uroot plain "${plain[@]}"
add_uroot networked "${networked[@]}"

make_disk "$tree" root.erofs
mark_current userland "$key"
