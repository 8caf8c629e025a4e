#!/bin/bash
# Puts SeaweedFS, the S3 server that the tests start, at out/tools/s3/bin/weed.
. "$(dirname "$0")/lib.sh"
lock s3

version=4.18
prefix=$out/tools/s3
if is_current s3 $version "$prefix/bin/weed"; then exit; fi
rm -rf "$prefix"

if command -v micromamba >/dev/null; then
	say "Installing SeaweedFS $version from conda-forge"
	micromamba create -qy -p "$prefix" --override-channels -c conda-forge "seaweedfs=$version" \
		</dev/null >"$work/s3.log" 2>&1 || die "$(tail -n 20 "$work/s3.log")"
elif weed=$(command -v weed); then
	mkdir -p "$prefix/bin"
	ln -s "$weed" "$prefix/bin/weed"
else
	die "the tests of S3 stores need SeaweedFS; put its \"weed\" on PATH, or micromamba to install it with"
fi
mark_current s3 $version
