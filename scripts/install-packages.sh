#!/bin/bash
# Installs what "make run" (run) or "make test" (test) needs and this machine lacks.
. "$(dirname "$0")/lib.sh"
lock packages

command -v go >/dev/null || die "Go is not on PATH; install it first"
if ! command -v apt-get >/dev/null; then
	say "This is not Debian or Ubuntu, so nothing is installed; a step that lacks a tool will name it"
	exit
fi

wanted=(qemu-system-x86 kmod xz-utils e2fsprogs)
if [ -z "${KERNEL:-}" ]; then
	wanted+=(gcc libc6-dev binutils flex bison bc perl libelf-dev bzip2)
fi
if [ "$1" = test ]; then
	wanted+=(gcc libc6-dev debootstrap debian-archive-keyring erofs-utils umoci skopeo systemd squashfs-tools python3-pip
		bochs bochs-term bochsbios vgabios tmux)
fi

missing=()
for package in $(printf '%s\n' "${wanted[@]}" | sort -u); do
	# shellcheck disable=SC2016 # dpkg expands it
	[ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
needs_source() { [ -z "${KERNEL:-}${KERNEL_SOURCE:-}" ] && ! compgen -G '/usr/src/linux-source-6.*.tar.*' >/dev/null; }
# busybox.sh downloads a package, which takes lists that are up to date.
needs_busybox() { [ -z "${BUSYBOX:-}" ] && [ ! -e "$busybox_cache/busybox" ]; }
# The emulated host finds its kernel in apt's lists, which container images leave out.
has_lists() { compgen -G '/var/lib/apt/lists/*_Packages*' >/dev/null; }
if [ ${#missing[@]} = 0 ] && ! needs_source && ! needs_busybox && has_lists; then exit; fi

log=$work/apt.log
apt_get() {
	as_root env DEBIAN_FRONTEND=noninteractive apt-get -qy -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 "$@" \
		</dev/null >"$log" 2>&1
}

say "Updating apt's package lists"
# One broken third-party source fails the update, and need not matter.
apt_get update || say "apt-get update failed in part: $(tail -n 1 "$log")"
if needs_source; then
	sources=$(apt-cache pkgnames linux-source- | grep -E '^linux-source-[0-9]' | sort -V) ||
		die "apt has no linux-source package; name a tarball with KERNEL_SOURCE=FILE"
	missing+=("$(grep -x 'linux-source-6\.12' <<<"$sources" || tail -n 1 <<<"$sources")")
fi
if [ ${#missing[@]} = 0 ]; then exit; fi
say "Installing with apt: ${missing[*]}"
apt_get install --no-install-recommends "${missing[@]}" || die "$(tail -n 20 "$log")"
