#!/bin/bash
# Puts SeaweedFS, the S3 server that the tests start, at out/tools/s3/bin/weed, and
# AWS's SDK for Python in out/tools/boto3.
. "$(dirname "$0")/lib.sh"
lock s3

pins=tests/testdata/aws/requirements.txt
sdk=$out/tools/boto3
if ! is_current boto3 "$(digest <$pins)" "$sdk/boto3"; then
	say "Installing boto3 in out/tools/boto3"
	rm -rf "$sdk"
	python=$(python_with_pip)
	"$python" -m pip install --only-binary :all: --target "$sdk" -r $pins \
		</dev/null >"$work/s3.log" 2>&1 || die "$(tail -n 20 "$work/s3.log")"
	ln -s "$python" "$sdk/python"
	# It is copied into a guest, which needs no other service's model.
	find "$sdk/botocore/data" -mindepth 1 -maxdepth 1 -type d ! -name s3 -exec rm -r {} +
	mark_current boto3 "$(digest <$pins)"
fi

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
