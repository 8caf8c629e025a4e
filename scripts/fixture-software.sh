#!/bin/bash
# Builds out/fixtures/software.img, a Debian root with the large programs that the
# slow tests run: container engines, browsers, Java and systemd.
. "$(dirname "$0")/lib.sh"
. scripts/debian-root.sh

suite=trixie
packages=(docker.io docker-cli docker-buildx docker-compose podman buildah crun netavark aardvark-dns nftables iptables
	systemd systemd-sysv dbus sudo strace gdb bubblewrap fuse3 bindfs iproute2 procps busybox-static
	chromium chromium-headless-shell firefox-esr fonts-dejavu-core
	maven default-jre-headless npm python3 python3-venv python3-certifi ca-certificates curl wget)
disk=$out/fixtures/software.img

if [ "${1:-}" = --build ]; then
	umask 022
	stage=$out/fixtures/software-stage
	rm -rf "$stage"
	debian_root "$stage/root" "$suite" "$2" "${packages[@]}"
	mkfs.erofs --quiet "$stage/disk" "$stage/root"
	mv -f "$stage/disk" "$disk"
	rm -rf "$stage"
	exit
fi

lock fixture-software
key=$(cat scripts/{fixture-software,debian-root}.sh | digest)
if is_current fixture-software "$key" "$disk"; then exit; fi
say "Building the slow tests' root in out/fixtures (about ten minutes, once)"
build_as_root scripts/fixture-software.sh "$work/fixture-software.log"
mark_current fixture-software "$key"
