#!/bin/bash
# Makes what the code interpreter's slow tests and its benchmark need, in out/fixtures/interpreter.
# pip takes an emulated guest far too long, so this does the recipe's steps here.
#
#   images   a store with python:test, a small Debian to build the recipes on, and
#            interpreter:test, which is what the interpreter's recipe makes of that
#   wheels   the recipe's packages, for a mock mirror
#   agents   openai-agents, with the E2B SDK that it pins
. "$(dirname "$0")/lib.sh"
. scripts/debian-root.sh

suite=bookworm
python_version=3.11
packages=(python3 python3-pip sudo curl ca-certificates procps)
recipe=templates/code-interpreter-v1
top=$out/fixtures/interpreter
site=usr/local/lib/python$python_version/dist-packages

make_root() {
	local root=$top/root
	rm -rf "$root" "$top/python.tar"
	debian_root "$root" "$suite" "$1" "${packages[@]}"
	echo 'deb [trusted=yes] https://apt.example.com ./' >"$root/etc/apt/sources.list"
	tar -C "$root" --numeric-owner --sort=name -cf "$top/python.tar" .

	cp -r "$top/wheels" "$root/tmp/"
	chroot "$root" sh -c 'pip install --break-system-packages --no-cache-dir --no-index --no-compile /tmp/wheels/*'
	rm -r "$root/tmp/wheels" "${root:?}/$site"/{pandas,matplotlib,numpy/*}/tests
	chroot "$root" python3 -m compileall -q -x '/(debugpy|jedi)/' "/$site"
	echo /opt/interpreter >"$root/$site/bulkhead_interpreter.pth"
	chroot "$root" useradd --create-home --shell /bin/bash user
	echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
}

make_images() {
	local root=$top/root layout=$top/stage/oci tag
	rm -rf "$top/stage" "$root/opt/interpreter"
	mkdir "$top/stage" "$root/opt/interpreter"
	cp -r $recipe/{bulkhead_interpreter,start.sh} "$root/opt/interpreter/"
	chroot "$root" python3 -m compileall -qf /opt/interpreter
	tar -C "$root" --numeric-owner --sort=name -cf "$top/stage/interpreter.tar" .
	ln "$top/python.tar" "$top/stage/"
	umoci init --layout "$layout"
	for tag in python interpreter; do
		umoci new --image "$layout:$tag"
		umoci raw add-layer --image "$layout:$tag" "$top/stage/$tag.tar"
	done
	umoci config --image "$layout:interpreter" --config.user user --config.workingdir /home/user
	chown -R "$1" "$top/stage"
}

case ${1:-} in
--build) # as root
	umask 022
	make_root "$2"
	exit
	;;
--images) # as root
	umask 022
	make_images "$2"
	exit
	;;
--pull) # with a registry
	for tag in python interpreter; do
		skopeo --insecure-policy copy --quiet --dest-tls-verify=false "oci:$top/stage/oci:$tag" "docker://$REGISTRY/$tag:test"
		"$out/bin/bulkhead" --state "$top/stage/state" image pull "$REGISTRY/$tag:test"
	done
	echo "$REGISTRY" >"$top/stage/registry"
	exit
	;;
esac

lock fixture-interpreter
mkdir -p "$top"
log=$work/fixture-interpreter.log
quietly() { "$@" </dev/null >"$log" 2>&1 || die "$1 failed: $(tail -n 20 "$log")"; }
python=$(python_with_pip)

key=$(cat scripts/{fixture-interpreter,debian-root}.sh $recipe/requirements.txt | digest)
if ! is_current interpreter-root "$key" "$top"/{wheels,root,python.tar}; then
	say "Building the code interpreter's root in out/fixtures/interpreter (a few minutes, once)"
	rm -rf "$top/wheels"
	quietly "$python" -m pip download --only-binary :all: --python-version $python_version --dest "$top/wheels" -r $recipe/requirements.txt
	build_as_root scripts/fixture-interpreter.sh "$log"
	mark_current interpreter-root "$key"
fi

key=$({
	echo "$key"
	cat $recipe/start.sh $recipe/bulkhead_interpreter/*.py
	grep -hE '^const \w*[vV]ersion\b' internal/storage/image/*.go
} | digest)
if ! is_current interpreter-images "$key" "$top"/{images,registry}; then
	say "Making the code interpreter's images (about a minute)"
	scripts/binaries.sh
	quietly as_root scripts/fixture-interpreter.sh --images "$(id -u):$(id -g)"
	quietly go run ./cmd/internal/withregistry scripts/fixture-interpreter.sh --pull
	rm -rf "$top/images"
	mv "$top"/stage/{state/images,registry} "$top/"
	rm -rf "$top/stage"
	mark_current interpreter-images "$key"
fi

pins=tests/testdata/e2b/agents.txt
if ! is_current agents "$(digest <$pins)" "$top/agents/agents"; then
	say "Installing openai-agents"
	rm -rf "$top/agents"
	quietly "$python" -m pip install --only-binary :all: --target "$top/agents" -r $pins
	mark_current agents "$(digest <$pins)"
fi
