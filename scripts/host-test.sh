#!/bin/bash
# Runs the tests behind the build tag "host" as root, on what is already in out/.
#
#   PKG=./dir   only these packages      HOSTS=N   how many emulated hosts at once
#   RUN=regexp  only these tests         V=1       show passing tests' output too
#   MEMORY=4G   each emulated host's memory, for ./tests
#   EMULATE='--cpu intel'   flags for bulkhead-emulate, which then runs every test
#
# ./tests and ./vmm use this machine's KVM if it is usable. The rest make
# namespaces and firewall rules, so they always go to an emulated host.
. "$(dirname "$0")/lib.sh"

hosts=${HOSTS:-$(nproc)}
memory_gib=$(awk '/^MemTotal/ {print int($2 / 2^20)}' /proc/meminfo)
if [ -z "${HOSTS:-}" ]; then
	hosts=$((hosts > 4 ? 4 : hosts))
	# A host commits only the memory that it touches, and few tests touch much.
	hosts=$((hosts > memory_gib / 4 ? memory_gib / 4 : hosts))
	hosts=$((hosts < 1 ? 1 : hosts))
fi
[[ $hosts =~ ^[1-9][0-9]?$ ]] || die "HOSTS must be a number from 1 to 99"
limit=20m
if [ -n "${BULKHEAD_SOAK:-}" ]; then limit=6h; fi
read -ra hardware <<<"${EMULATE:-}"
# Bochs has a clock of its own, far slower than ours, and no fault that excuses a second try.
intel=false silence=180 tries=4
if [[ " ${hardware[*]} " =~ \ --cpu[\ =] && ! " ${hardware[*]} " =~ \ --cpu[\ =]amd ]]; then intel=true silence=1800 tries=1; fi
module=$(go list -m)

run=$(mktemp -d "$work/host-test.XXXXXX")
workers=()
finish() {
	if [ ${#workers[@]} -gt 0 ]; then kill "${workers[@]}" 2>/dev/null || true; fi
	wait
	rm -rf "$run"
}
trap finish EXIT
mkdir "$run"/{bin,real,emulated}

# A job is a folder under real/ or emulated/, which host-test-worker.sh describes.
jobs=0
add_job() {
	local job
	printf -v job '%s/%s/%04d' "$run" "$1" $((jobs++))
	mkdir "$job"
	printf '%s\n' "$2" "$3" "$4" >"$job/spec"
}

read -ra patterns <<<"${PKG:-./...}"
found=$(tagged_packages host "${patterns[@]}")
[ -n "$found" ] || die "no host tests in ${patterns[*]}"
# ./tests goes last, since its many small jobs even out the hosts' shares.
mapfile -t packages < <(grep -vx ./tests <<<"$found" || true; grep -x ./tests <<<"$found")

kvm=emulated
if [ ${#hardware[@]} = 0 ] && grep -qxE './(tests|vmm)' <<<"$found"; then
	if kvm_is_usable; then
		kvm=real
	else
		say "This machine cannot run sandboxes itself (see \"out/bin/bulkhead doctor\"), so the tests use the slower emulated host"
	fi
fi

# As for "go test", the part of RUN after a slash selects subtests.
top=${RUN:-}
subtests=
if [[ $top == */* ]]; then subtests=/${top#*/} top=${top%%/*}; fi

status=0
memory=4G
for package in "${packages[@]}"; do
	binary=$run/bin/$(tr ./ _- <<<"$package").test
	if ! go test -c -tags host -o "$binary" "$package"; then
		printf 'FAIL\t%s [build failed]\n' "$module${package#.}"
		status=1
		continue
	fi
	# Names come from the source, since a TestMain may not run outside the host.
	prefix=TestHost
	if [ "$package" = ./tests ]; then prefix='Test|Example'; fi
	mapfile -t names < <(sed -nE "s/^func (($prefix)\w*)\((\w+ \*testing\.T)?\).*/\1/p" "$package"/*_test.go |
		grep -P -- "$top")
	if [ ${#names[@]} = 0 ]; then continue; fi
	case $package in
	./tests)
		memory=${MEMORY:-8G}
		if [[ ${names[*]} == *Example* ]]; then go build -o "$out/fixtures/examples/" ./examples/... || status=1; fi
		for name in "${names[@]}"; do add_job $kvm "$package" "$binary" "^$name\$$subtests"; done
		;;
	*)
		where=emulated
		if [ "$package" = ./vmm ]; then where=$kvm; fi
		add_job $where "$package" "$binary" "^($(IFS='|' && echo "${names[*]}"))\$$subtests"
		;;
	esac
done
[ $jobs -gt 0 ] || [ $status != 0 ] || die "no host test matches RUN=${RUN:-}"

if ! $intel; then hardware+=(--memory "$memory"); fi
unset TMPDIR BULKHEAD_STATE
worker=(env "PATH=$out/bin:$PATH" "BULKHEAD_ASSETS=$assets" "BULKHEAD_FIXTURES=$out/fixtures"
	"BULKHEAD_SOAK=${BULKHEAD_SOAK:-}" "BULKHEAD_FULL=${BULKHEAD_FULL:-}" "BULKHEAD_TEST_HOST=${EMULATE:-}"
	"$PWD/scripts/host-test-worker.sh" "$limit")

# keep_host NAME runs a worker on an emulated host. If QEMU's nested
# virtualisation stops a host dead, and only then, its job is tried once more.
keep_host() {
	local beat=$run/emulated/$1.beat pid job
	trap 'kill -9 $pid; exit 1' TERM
	for _ in $(seq $tries); do
		touch "$beat"
		"$out/bin/bulkhead-emulate" "${hardware[@]}" --share "$run/emulated" -- "${worker[@]}" "$run/emulated" "$1" </dev/null &
		pid=$!
		while kill -0 $pid 2>/dev/null; do
			sleep 1
			if [ $(($(date +%s) - $(stat -c %Y "$beat"))) -gt $silence ]; then kill -9 $pid 2>/dev/null || true; fi
		done
		if wait $pid; then return; fi
		say "The emulated host $1 has died or stopped its clock"
		for job in "$run"/emulated/*/; do
			if [ "$(readlink "$job/claim")" = "$1" ] && [ ! -e "$job/result" ] && mkdir "$job/retried" 2>/dev/null; then
				say "It was running $(tail -n 1 "$job/spec")"
				rm "$job/claim"
			fi
		done
	done
	return 1
}

queued=$(find "$run/emulated" -name spec | wc -l)
for ((i = 0; i < hosts && i < queued; i++)); do
	keep_host "host$i" &
	workers+=($!)
done
if [ $kvm = real ]; then
	as_root "${worker[@]}" "$run/real" real </dev/null || status=1
fi
for pid in "${workers[@]}"; do wait "$pid" || status=1; done
workers=()

for package in "${packages[@]}"; do
	verdict='' seconds=0
	for job in "$run"/{real,emulated}/*/; do
		[ "$(head -n 1 "$job/spec" 2>/dev/null)" = "$package" ] || continue
		code=unfinished took=0
		if [ -e "$job/result" ]; then read -r code took <"$job/result"; fi
		seconds=$((seconds + took))
		if [ $code != 0 ] || [ -n "${V:-}" ]; then cat "$job/log" 2>/dev/null || true; fi
		if [ $code = unfinished ]; then echo "--- FAIL: $(tail -n 1 "$job/spec") did not finish"; fi
		if [ $code != 0 ]; then verdict=FAIL status=1; fi
		verdict=${verdict:-ok  }
	done
	if [ -n "$verdict" ]; then printf '%s\t%s\t%ss\n' "$verdict" "$module${package#.}" $seconds; fi
done
exit $status
