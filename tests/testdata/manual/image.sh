#!/bin/bash
# usage: image.sh BUSYBOX FOLDER
# Makes the root that stands for every image in the manual, with a mock of each program that is run in one.
set -eu
mkdir -p "$2"/{bin,sbin,etc,tmp,run/systemd}
cd "$2"
cp "$1" bin/busybox
for applet in $("$1" --list | grep -vxE 'busybox|init'); do ln -s busybox "bin/$applet"; done
printf 'root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' >etc/passwd
echo NAME=Mock >etc/os-release

mock() { printf '#!/bin/sh\n%s\n' "$2" >"$1" && chmod 755 "$1"; }
for program in bin/{bash,pip,mongosh,docker,dockerd,systemctl,demo} agent; do mock $program 'echo "$0 $*"'; done
mock bin/python3 'case $* in *http.server*) exec httpd -f -p 8000 -h /etc ;; *job.py | *build.py) mkdir -p out ;; esac; echo 42'
mock bin/app 'echo up >/tmp/index.html; exec httpd -f -p 8000 -h /tmp'
mock sbin/init 'mkdir -p /run/systemd; ln -sf /dev/log /run/systemd/private; exec syslogd -n'
# This is as much of the code interpreter as its SDK needs.
mock bin/answer 'sleep 2; printf "HTTP/1.0 200 OK\r\n\r\n%s\n" "{\"type\":\"result\",\"text\":\"2\",\"is_main_result\":true}"; timeout 2 cat >/dev/null'
