#!/bin/bash
# Builds the Debian root that the end-to-end tests run real software on, as a
# folder, an EROFS disk and a tar file under out/fixtures, and then the images.
# DEBIAN_MIRROR overrides the mirror that apt is configured with.
. "$(dirname "$0")/lib.sh"

suite=bookworm
packages=(python3 python3-pip git gcc libc6-dev make curl ca-certificates nodejs postgresql
	runc util-linux procps iproute2 libcap2-bin busybox-static)
fixtures=$out/fixtures

# Runs as root, in a mount namespace of its own.
build() {
	local mirror=$1 stage=$fixtures/stage
	local root=$stage/debian
	rm -rf "$stage"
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
	chroot "$root" apt-get -qy -o Acquire::Retries=3 install --no-install-recommends "${packages[@]}"
	umount "$root/proc"

	rm -rf "$root"/etc/apt/apt.conf.d/machine "$root"/var/lib/apt/lists/* \
		"$root"/var/cache/apt/{*.bin,archives/*.deb} "$root"/usr/share/{doc,info,locale,man}/*
	printf '127.0.0.1 localhost\n::1 localhost\n' >"$root/etc/hosts"
	echo localhost >"$root/etc/hostname"
	: >"$root/etc/resolv.conf"

	mkfs.erofs --quiet "$stage/debian.img" "$root"
	tar -C "$root" --numeric-owner --xattrs --xattrs-include='*' --sort=name -cf "$stage/debian.tar" .
	rm -rf "$fixtures/debian"
	mv -f "$stage"/debian{,.img,.tar} "$fixtures/"
	rmdir "$stage"
}

if [ "${1:-}" = --build ]; then
	umask 022
	build "$2"
	exit
fi

lock fixtures
key=$(digest <scripts/fixtures.sh)
if is_current fixtures "$key" "$fixtures"/debian{,.img,.tar}; then exec scripts/fixture-images.sh; fi
say "Building the tests' Debian root in out/fixtures (a few minutes, once)"
mkdir -p "$fixtures"
log=$work/fixtures.log
if ! as_root env http_proxy="${http_proxy:-}" https_proxy="${https_proxy:-}" unshare --mount \
	scripts/fixtures.sh --build "${DEBIAN_MIRROR:-$(configured_mirror)}" >"$log" 2>&1; then
	tail -n 20 "$log" >&2
	die "could not build the Debian root; the whole log is in $log"
fi
mark_current fixtures "$key"
exec scripts/fixture-images.sh
