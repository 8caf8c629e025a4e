#!/bin/bash
# Puts Kubernetes, etcd and Helm in out/tools/kubernetes/bin, and unpacks Debian's containerd, runc
# and CNI plugins below out/tools/runtime. It installs no service.
. "$(dirname "$0")/lib.sh"
lock kubernetes

version=1.34.3
prefix=$out/tools/kubernetes
log=$work/kubernetes.log
quietly() { "$@" </dev/null >"$log" 2>&1 || die "$1 failed: $(tail -n 20 "$log")"; }

if ! is_current kubernetes $version "$prefix"/bin/{kube-apiserver,kubelet,kubectl,helm,etcd}; then
	command -v micromamba >/dev/null || die "the tests of a fleet need micromamba, to install Kubernetes with"
	say "Installing Kubernetes $version from conda-forge"
	rm -rf "$prefix"
	quietly micromamba create -qy -p "$prefix" --override-channels -c conda-forge kubernetes-{server,node,client}=$version kubernetes-helm etcd
	mark_current kubernetes $version
fi

runtime=$out/tools/runtime
if [ ! -e "$runtime/usr/bin/containerd" ]; then
	rm -rf "$runtime.new"
	mkdir -p "$runtime.new"
	(cd "$runtime.new" && quietly apt-get download containerd runc containernetworking-plugins)
	for package in "$runtime.new"/*.deb; do
		dpkg-deb -x "$package" "$runtime.new"
		rm "$package"
	done
	mv -T "$runtime.new" "$runtime"
fi
