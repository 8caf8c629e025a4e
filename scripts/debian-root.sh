# Makes Debian roots for the tests. Source it after lib.sh.
# DEBIAN_MIRROR overrides the mirror that apt is configured with.
# shellcheck shell=bash

# debian_root DIR SUITE MIRROR PACKAGE... runs as root, in a mount namespace of its own.
debian_root() {
	local root=$1 suite=$2 mirror=$3
	mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
	cat >"$root/etc/dpkg/dpkg.cfg.d/small" <<-'END'
		force-unsafe-io
		path-exclude=/usr/share/doc/*
		path-exclude=/usr/share/info/*
		path-exclude=/usr/share/locale/*
		path-exclude=/usr/share/man/*
	END
	debootstrap --variant=minbase "$suite" "$root" ${mirror:+"$mirror"}

	# apt in the new root reaches the mirror as this machine does, and starts no server.
	cp /etc/hosts /etc/resolv.conf "$root/etc/"
	apt-config dump Acquire::http Acquire::https >"$root/etc/apt/apt.conf.d/machine"
	printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
	chmod +x "$root/usr/sbin/policy-rc.d"
	mount -t proc proc "$root/proc"
	export DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8
	unset TMPDIR
	chroot "$root" apt-get -q -o Acquire::Retries=3 update
	chroot "$root" apt-get -qy -o Acquire::Retries=3 install --no-install-recommends "${@:4}"
	umount "$root/proc"

	rm -rf "$root"/etc/apt/apt.conf.d/machine "$root"/var/lib/apt/lists/* \
		"$root"/var/cache/apt/{*.bin,archives/*.deb} "$root"/usr/share/{doc,info,locale,man}/*
	printf '127.0.0.1 localhost\n::1 localhost\n' >"$root/etc/hosts"
	echo localhost >"$root/etc/hostname"
	: >"$root/etc/resolv.conf"
}

# build_as_root SCRIPT LOG runs "SCRIPT --build MIRROR" where it can call debian_root.
build_as_root() {
	mkdir -p "$out/fixtures"
	if ! as_root env http_proxy="${http_proxy:-}" https_proxy="${https_proxy:-}" unshare --mount \
		"$1" --build "${DEBIAN_MIRROR:-$(configured_mirror)}" >"$2" 2>&1; then
		tail -n 20 "$2" >&2
		die "could not build the Debian root; the whole log is in $2"
	fi
}
