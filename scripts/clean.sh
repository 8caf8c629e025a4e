#!/bin/bash
# Removes out/. The kernels, BusyBox and u-root's programs stay in the user's cache folder.
. "$(dirname "$0")/lib.sh"

# The Debian root belongs to root.
rm -rf "$out" 2>/dev/null || as_root rm -rf --one-file-system "$out"
