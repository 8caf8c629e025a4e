# What is around the manual's commands. Each page's run in a new folder, after this.
# shellcheck shell=bash
set -eo pipefail

sudo() { "$@"; }
python3() { "$BULKHEAD_FIXTURES/e2b/bin/python" -B "$@"; }
e2b() { "$BULKHEAD_FIXTURES/e2b/bin/node" "$BULKHEAD_FIXTURES/e2b/node_modules/.bin/e2b" "$@"; }
docker() { command bulkhead image export mock:1 -o saved.tar && cat saved.tar; }
curl() { command curl --fail --connect-to ::127.0.0.1:3000 "${@/#https:/http:}"; }
export PYTHONPATH=$BULKHEAD_FIXTURES/e2b/python HOME=$PWD

# Building, installing and measuring have tests of their own. Here their targets, names and flags are checked.
make() { command make -n -C "$REPOSITORY" "$@" >/dev/null; }
apt() { [[ $* == *.deb ]]; }
tar() { [[ $* == *.tar.gz ]]; }
go() { if [[ $* =~ bench\ ([A-Za-z]+) ]]; then grep -rqE --include='*_test.go' "^func Benchmark\w*${BASH_REMATCH[1]}" "$REPOSITORY"/{internal,tests,daemon}; fi; }
scripts/bench.sh() { bulkhead bench "$@"; }
out/bin/bulkhead() { bulkhead "$@"; }
out/bin/bulkhead-emulate() {
	while [ "$1" != -- ]; do shift; done
	if [[ $* == *test.bench* ]]; then go "$@"; else "${@:2}"; fi
}

stop_daemon() {
	if [ -n "${daemon:-}" ]; then
		BULKHEAD_API_KEY='' command bulkhead ls -q | xargs -r bulkhead rm
		kill "$daemon"
		wait "$daemon"
	fi
}
trap 'stop_daemon; rm -rf /var/lib/bulkhead/keys' EXIT

bulkhead() {
	case $1 in
	bench) command bulkhead "$@" --help >/dev/null ;;
	verify) command bulkhead "$@" --only '^host/name$|^egress/unlisted-name$' ;;
	serve)
		stop_daemon
		# An emulated host has no other model.
		(exec bulkhead "${@/x86-64-v3/host}" --log-level=warn --spares=0 --max-memory=64G --domain=sandboxes.example.com) &
		daemon=$!
		until command bulkhead ls >/dev/null 2>&1; do kill -0 $daemon && sleep 1; done
		;;
	*) command bulkhead "$@" ;;
	esac
}

for name in python:3.13 debian:12 base:1 app:1; do bulkhead image tag mock:1 $name; done
export TOKEN=a-long-value CLIENT_SECRET=a-long-value KEY=a-long-value
export AWS_ACCESS_KEY_ID=a-long-value AWS_SECRET_ACCESS_KEY=a-long-value AWS_SESSION_TOKEN=a-long-value
echo "$TOKEN" >token.txt
echo 'print(42)' | tee job.py >build.py
echo 'NAME=value' >.env
echo '192.0.2.1 GET /' >access.log
echo 'allow api.example.com' >agent.policy
printf 'FROM base:1\nCOPY job.py /\nCMD ["demo"]\n' >Dockerfile
mkdir -p templates/code-interpreter-v1
echo 'FROM base:1' >templates/code-interpreter-v1/Dockerfile
echo '{"start": "nc -ll -p 49999 -e answer", "ready": "netstat -ltn | grep -q 49999", "public": true}' >templates/code-interpreter-v1/template.json

# before PAGE N prepares what the text around a page's Nth example takes for granted.
before() {
	case $1:$2 in
	guest:0 | operating:0) bulkhead serve ;;
	builds:1) bulkhead serve && bulkhead create --name ID --image base:1 ;;
	commands:0) ln -s "$BULKHEAD_FIXTURES/debian.img" . ;;
	images:0) mkdir rootfs && cp -a "$MOCK_ROOT"/. rootfs ;;
	network:0)
		# Their root has the programs that they run.
		eval "real_$(declare -f bulkhead)"
		bulkhead() { if [[ $* == *--image* ]]; then real_bulkhead "$@"; else real_bulkhead run --image base:1 "${@:2}"; fi; }
		;;
	daemon:2)
		key=$(bulkhead key create team)
		id=$(BULKHEAD_API_KEY=$key bulkhead create --daemon http://127.0.0.1:3000)
		token=$(bulkhead inspect --json "$id" | sed -n 's/.*"port_token": "\(.*\)".*/\1/p')
		bulkhead exec -d "$id" -- app
		bulkhead exec "$id" -- sh -c 'until wget -qO- localhost:8000; do sleep 1; done'
		;;
	esac
}
