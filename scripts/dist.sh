#!/bin/bash
# Packs what is in out/ as a tarball, a .deb and an OCI image, in out/dist.
. "$(dirname "$0")/lib.sh"
lock dist
umask 022

[ -z "${KERNEL:-}" ] || die "a package names its kernel's source, so it cannot take KERNEL=FILE; use KERNEL_SOURCE=FILE"
if [ -n "${BUSYBOX:-}" ] && [ ! -f "${BUSYBOX_SOURCE:-}" ]; then
	die "a package names its BusyBox's source, so BUSYBOX=FILE needs BUSYBOX_SOURCE=FILE, a tarball of that source"
fi
if [ -z "${BUSYBOX:-}" ] && [ -n "${BUSYBOX_SOURCE:-}" ]; then
	die "BUSYBOX_SOURCE=FILE builds nothing; name the program that was built from it with BUSYBOX=FILE"
fi
command -v dpkg-deb >/dev/null || die "dpkg-deb is missing; install the package dpkg"
maintainer=${MAINTAINER:-Bulkhead <maintainers@example.com>}
[[ $maintainer =~ ^[^[:cntrl:]\<\>]{1,100}\ \<[^[:space:]\<\>]{3,100}\>$ ]] || die 'MAINTAINER must look like "Name <address@example.com>"'

# Before the first tag, a version sorts by its commit's time.
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
version=$("$out/bin/bulkhead" version | cut -d' ' -f2)
if [[ $version =~ ^v[0-9]+\. ]]; then
	version=${version#v}
else
	version=0~$(date -ud "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S).$version
fi
version=${version//[^A-Za-z0-9.~]/+}

# The root must hold the BusyBox that is named below.
scripts/userland.sh

stage=$work/dist
name=bulkhead-$version-linux-amd64
tree=$stage/$name
doc=$tree/share/doc/bulkhead
rm -rf "$stage"
install -D -m 755 -t "$tree/bin" "$out"/bin/bulkhead{,-emulate}
install -D -m 755 -t "$tree/lib/bulkhead" "$assets"/bulkhead-{daemon,vmm,gateway,helper,image,dockerfile,probe}
install -m 644 -t "$tree/lib/bulkhead" "$assets"/{agent,root,bench,probe}.erofs
install -D -m 644 -t "$tree/lib/systemd/system" deploy/packaging/bulkhead.service
for completion in bash:bash-completion/completions/bulkhead zsh:zsh/site-functions/_bulkhead fish:fish/vendor_completions.d/bulkhead.fish; do
	"$out/bin/bulkhead" completion "${completion%%:*}" | install -D -m 644 /dev/stdin "$tree/share/${completion#*:}"
done
install -D -m 644 -t "$doc" README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md LICENSE kernel-config/x86_64.config
install -D -m 644 -t "$doc/docs" docs/*
(cd deploy && find helm grafana -type f -exec install -D -m 644 {} "$tree/share/bulkhead/{}" \;)
find templates -type f ! -name "*.pyc" -exec install -D -m 644 {} "$tree/share/bulkhead/{}" \;

# The kernel comes from the cache by its source's content, so the two cannot differ.
source=${KERNEL_SOURCE:-$(printf '%s\n' /usr/src/linux-source-*.tar.* | sort -V | sed -n '/-6\.12\./{p;q};$p')}
BULKHEAD_ASSETS=$tree/lib/bulkhead "$out/bin/bulkhead" setup "--kernel-source=$source" 2>"$work/dist.log" || die "$(cat "$work/dist.log")"
origin="a tarball that whoever built this package chose"
if package=$(dpkg-query -S "$(realpath "$source")" 2>/dev/null); then
	# shellcheck disable=SC2016 # dpkg expands it
	origin=$(dpkg-query -Wf 'the package ${Package} ${Version}, built from ${source:Package} ${source:Version}' "${package%%:*}")
fi

busybox=$(scripts/busybox.sh)
if [ -n "${BUSYBOX:-}" ]; then
	busybox_origin="$(basename "$BUSYBOX_SOURCE"), a tarball that whoever built this package chose, with the SHA-256 $(digest <"$BUSYBOX_SOURCE")"
	busybox_libraries="those that whoever built it chose"
else
	# shellcheck disable=SC2016 # dpkg expands it
	busybox_origin=$(dpkg-deb -W --showformat 'the package ${Package} ${Version}, built from ${source:Package} ${source:Version}' "$busybox_cache/package.deb")
	busybox_libraries=$(dpkg-deb -f "$busybox_cache/package.deb" Built-Using)
	install -D -m 644 -t "$doc/licenses/busybox" "$busybox_cache/copyright"
	install -D -m 644 /usr/share/common-licenses/LGPL-2.1 "$doc/licenses/glibc/COPYING"
fi
install -D -m 644 -t "$doc/licenses/linux" kernel-config/{inodes.go,shared_text.h.in}
install -D -m 644 -t "$doc/licenses/busybox" guest/userland/prepare/main.go scripts/userland.sh

cat >"$doc/copyright" <<END
Bulkhead is under the Apache License, version 2.0, in LICENSE.

lib/bulkhead/vmlinux is Linux, under the GNU General Public License, version 2,
in licenses/linux. Its build changes one line and includes one header, which are there too.

  Release:  $(grep -aom 1 'Linux version [0-9][!-~]*' "$tree/lib/bulkhead/vmlinux" | sed -n 1p)
  Source:   $(basename "$source"), from $origin
  SHA-256:  $(digest <"$source")
  Options:  x86_64.config, over "make tinyconfig"
  Rebuild:  bulkhead setup --kernel-source FILE

/usr/lib/busybox in lib/bulkhead/root.erofs is BusyBox, under the GNU General Public
License, version 2, in licenses/busybox. Bulkhead changes one byte in the name of
each applet that it leaves out, with main.go and userland.sh in that folder.

  Release:  $(grep -aom 1 'BusyBox v[0-9][!-~]*' "$busybox" | sed -n 1p)
  Source:   $busybox_origin
  Linked:   ${busybox_libraries:-glibc, as the distribution had it then}
  SHA-256:  $(digest <"$busybox"), of the program before that change
  Rebuild:  make build BUSYBOX=FILE

Whoever passes this package on must make those sources available too.

The programs hold Go's standard library and other Go modules, whose licences are
in licenses/.
END
for program in linux busybox; do install -D -m 644 /usr/share/common-licenses/GPL-2 "$doc/licenses/$program/COPYING"; done
modules() { go list -C "$1" -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' "${@:2}"; }
{
	echo "go $(go env GOROOT)"
	modules . ./cmd/...
	modules guest/userland tool
} | sort -u | while read -r module dir; do
	mkdir -p "$doc/licenses/$module"
	find "$dir/" -maxdepth 1 -type f -iregex '.*/\(licen[cs]e\|copying\|notice\)[^/]*' -exec install -m 644 -t "$doc/licenses/$module" {} +
done

mkdir -p "$out/dist"
rm -f "$out"/dist/bulkhead{-*-linux-amd64.tar.gz,-*-oci.tar,_*_amd64.deb} # so that a pattern finds one version
tarball=$out/dist/$name.tar.gz
tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -cf - "$name" | gzip -n >"$stage/tarball"
mv "$stage/tarball" "$tarball"

image=$out/dist/bulkhead-$version-oci.tar
go run ./cmd/internal/mkimage "$tree" "$work/bin/public-roots.pem" "$stage/image"
mv "$stage/image" "$image"

root=$stage/deb
mkdir -p "$root/DEBIAN"
mv "$tree" "$root/usr"
mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
sed -i 's|/usr/local/|/usr/|' "$root/usr/lib/systemd/system/bulkhead.service"
install -m 755 -t "$root/DEBIAN" deploy/packaging/{postinst,prerm}
ln "$root"/DEBIAN/{postinst,postrm}
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
{
	printf 'Package: bulkhead\nVersion: %s\nMaintainer: %s\nInstalled-Size: %s\n' "$version" "$maintainer" "$(du -sk --apparent-size "$root/usr" | cut -f1)"
	cat deploy/packaging/control
} >"$root/DEBIAN/control"
deb=$out/dist/bulkhead_${version}_amd64.deb
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$stage/package" >/dev/null
mv "$stage/package" "$deb"
rm -rf "$stage"
printf '%s\n' "$tarball" "$deb" "$image"
