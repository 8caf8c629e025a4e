#!/bin/bash
# Installs E2B's SDKs and CLI, at the versions in tests/testdata/e2b, under out/fixtures/e2b,
# along with links to a Python and a Node that can run them.
. "$(dirname "$0")/lib.sh"
lock sdks

pins=tests/testdata/e2b
prefix=$out/fixtures/e2b
node_major=22
key=$(cat scripts/sdks.sh $pins/requirements.txt $pins/package.json | digest)
if is_current sdks "$key" "$prefix"/{bin/python,bin/node,python/e2b,node_modules/e2b}; then exit; fi

say "Installing the E2B SDKs in out/fixtures/e2b"
rm -rf "$prefix"
mkdir -p "$prefix/bin"
log=$work/sdks.log
quietly() { "$@" </dev/null >"$log" 2>&1 || die "$1 failed: $(tail -n 20 "$log")"; }

python=$(python_with_pip)
ln -s "$python" "$prefix/bin/python"
quietly "$python" -m pip install --only-binary :all: --target "$prefix/python" -r $pins/requirements.txt

node_will_do() {
	command -v npm >/dev/null && node -e '
		const [major, minor] = process.versions.node.split(".").map(Number)
		process.exit(major >= 22 || major == 20 && minor >= 19 ? 0 : 1)' 2>/dev/null
}
if ! node_will_do; then
	command -v micromamba >/dev/null ||
		die "the tests of the JavaScript SDK need npm and Node 20.19 or 22 and up, or micromamba to install them with"
	quietly micromamba create -qy -p "$prefix/node" --override-channels -c conda-forge "nodejs=$node_major"
	PATH=$prefix/node/bin:$PATH
fi
ln -s "$(node -p process.execPath)" "$prefix/bin/node"
cp $pins/package.json "$prefix/"
quietly npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --no-package-lock
mark_current sdks "$key"
