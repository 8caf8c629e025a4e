#!/bin/bash
# Prints the path of the default root's BusyBox: the file BUSYBOX, or the one in the
# distribution's package busybox-static. That package is unpacked in the user's cache and
# never installed, since it would displace the busybox that a machine's initramfs uses.
. "$(dirname "$0")/lib.sh"

if [ -n "${BUSYBOX:-}" ]; then
	[ -f "$BUSYBOX" ] || die "BUSYBOX=$BUSYBOX is not a file"
	realpath -- "$BUSYBOX"
	exit
fi

lock busybox
if [ ! -e "$busybox_cache/busybox" ]; then
	instead='name a static BusyBox with BUSYBOX=FILE'
	command -v apt-get >/dev/null || die "this is not Debian or Ubuntu; $instead"
	say "Downloading the package busybox-static to $busybox_cache"
	mkdir -p "$busybox_cache"
	stage=$(mktemp -d "$busybox_cache/stage.XXXXXX")
	trap 'rm -rf "$stage"' EXIT
	(cd "$stage" && apt-get -q -o Acquire::Retries=3 download busybox-static) </dev/null >"$work/busybox.log" 2>&1 ||
		die "$(tail -n 5 "$work/busybox.log")"$'\n'"Run \"sudo apt-get update\", or $instead"
	dpkg-deb -x "$stage"/*.deb "$stage/files"
	mv "$stage"/*.deb "$busybox_cache/package.deb"
	mv "$stage/files/usr/share/doc/busybox-static/copyright" "$busybox_cache/"
	# It is in /bin or /usr/bin, by release.
	mv "$(find "$stage/files" -type f -path '*/bin/busybox')" "$busybox_cache/"
fi
echo "$busybox_cache/busybox"
