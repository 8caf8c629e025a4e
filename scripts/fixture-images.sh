#!/bin/bash
# Makes the tests' OCI images with umoci, for fixtures.sh.
#
#   out/fixtures/oci     a layout of the small ones, which the tests pull for themselves
#   out/fixtures/images  a store with the Debian ones, which would take an emulated
#                        host many minutes to convert
. "$(dirname "$0")/lib.sh"

fixtures=$out/fixtures
debian=$fixtures/debian
stage=$fixtures/image-stage

new_image() {
	[ -d "${1%:*}" ] || umoci init --layout "${1%:*}"
	umoci new --image "$1"
}

make_small() {
	local scratch=$stage/oci:scratch app=$stage/oci:app root=$stage/root applet
	gcc -static -Os -s -o "$stage/probe" tests/testdata/probe.c
	new_image "$scratch"
	umoci insert --image "$scratch" "$stage/probe" /probe
	umoci config --image "$scratch" --config.cmd /probe --config.cmd alone

	mkdir -p "$root"/{bin,etc,opaque/inner,plain} "$stage/opaque"
	cp "$debian/bin/busybox" "$root/bin/"
	for applet in sh cat id ls stat; do ln -s busybox "$root/bin/$applet"; done
	printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n' >"$root/etc/passwd"
	printf 'root:x:0:\napp:x:1001:\nextra:x:1002:app\n' >"$root/etc/group"
	install "$stage/probe" "$root/bin/probe"
	install -m 4755 "$stage/probe" "$root/bin/probe-setuid"
	install "$stage/probe" "$root/bin/probe-capable"
	# This machine may have no setcap.
	"$debian"/lib/*/ld-linux*.so.? --library-path "$(echo "$debian"/lib/*-linux-gnu)" \
		"$debian/sbin/setcap" cap_net_raw=ep "$root/bin/probe-capable"
	touch "$root"/{opaque/{old,inner/old},plain/{kept,removed}} "$stage/opaque/new"
	ln "$root"/plain/{kept,linked}
	chown 12:34 "$root/plain/kept"
	chmod 640 "$root/plain/kept"
	touch -d @1234567890 "$root/plain/kept"
	new_image "$app"
	umoci insert --image "$app" "$root" /
	umoci insert --image "$app" --opaque "$stage/opaque" /opaque
	umoci insert --image "$app" --whiteout /plain/removed
	umoci config --image "$app" --config.user app --config.workingdir /srv/app \
		--config.env GREETING='from the image' --config.env PATH=/bin \
		--config.entrypoint probe --config.entrypoint first --config.cmd 'by default'
}

make_big() {
	local image=$stage/big:debian version
	version=$(ls "$debian/usr/lib/postgresql")
	new_image "$image"
	umoci raw add-layer --image "$image" "$fixtures/debian.tar"
	umoci config --image "$image" --config.cmd bash
	umoci config --image "$image" --tag postgres --config.user postgres \
		--config.env "PGDATA=/etc/postgresql/$version/main" \
		--config.entrypoint "/usr/lib/postgresql/$version/bin/postgres" --clear=config.cmd
}

case ${1:-} in
--build) # as root, for owners and capabilities
	umask 022
	rm -rf "$stage"
	mkdir "$stage"
	make_small
	make_big
	rm -rf "$stage/root" "$fixtures"/{oci,images}
	chown -R "$2" "$stage"
	exit
	;;
--pull) # with a registry
	for tag in debian postgres; do
		skopeo --insecure-policy copy --quiet --dest-tls-verify=false "oci:$stage/big:$tag" "docker://$REGISTRY/$tag:test"
		"$out/bin/bulkhead" --state "$stage/state" image pull "$REGISTRY/$tag:test"
	done
	exit
	;;
esac

key=$({
	cat "$work/fixtures.key" scripts/fixture-images.sh tests/testdata/probe.c
	grep -hE '^const \w*[vV]ersion\b' internal/storage/image/*.go
} | digest)
if is_current fixture-images "$key" "$fixtures"/{oci,images}; then exit; fi
say "Making the tests' images in out/fixtures (about a minute, once)"
scripts/binaries.sh
log=$work/fixture-images.log
if ! {
	as_root scripts/fixture-images.sh --build "$(id -u):$(id -g)" &&
		go run ./cmd/internal/withregistry scripts/fixture-images.sh --pull
} >"$log" 2>&1; then
	tail -n 20 "$log" >&2
	die "could not make the images; the whole log is in $log"
fi
mv "$stage/oci" "$stage/state/images" "$fixtures/"
rm -rf "$stage"
mark_current fixture-images "$key"
