#!/bin/bash
# Puts the guest kernel in out/: the file KERNEL, or one built from the tarball
# KERNEL_SOURCE or from the distribution's source.
. "$(dirname "$0")/lib.sh"
lock kernel

if [ -n "${KERNEL:-}" ]; then
	[ -f "$KERNEL" ] || die "KERNEL=$KERNEL is not a file"
	cmp -s -n 4 "$KERNEL" <(printf '\177ELF') || die "KERNEL=$KERNEL is not an ELF file; name a vmlinux, not a bzImage"
	publish "$KERNEL" "$assets/vmlinux"
	exit
fi

# "bulkhead setup" caches by content. This only spares it from hashing the source.
inputs() {
	{
		echo "${KERNEL_SOURCE:-}"
		cat kernel-config/*.{config,go,in}
		stat -Lc '%n %s %y' "${KERNEL_SOURCE:-}" /usr/src/linux-source-*.tar.* "$assets/vmlinux" 2>/dev/null || true
	} | digest
}
if is_current kernel "$(inputs)" "$assets/vmlinux"; then exit; fi
BULKHEAD_ASSETS=$assets "$out/bin/bulkhead" setup ${KERNEL_SOURCE:+"--kernel-source=$KERNEL_SOURCE"} >&2
mark_current kernel "$(inputs)"
