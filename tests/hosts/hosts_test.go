//go:build emulate

package hosts

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// prelude gives a script the commands "new" and "old", and a way to run either's daemon.
const prelude = `
new() { "$BULKHEAD_BUILT/bin/bulkhead" "$@"; }
old() { "$BULKHEAD_RELEASED/bin/bulkhead" "$@"; }
serve() {
	"$1/bin/bulkhead" serve --spares 0 --guest-timeout 5m "${@:2}" 2>>/scratch/log &
	daemon=$!
	until new ls >/dev/null 2>&1; do kill -0 $daemon; sleep 1; done
}
stop() { kill $daemon; wait $daemon; }
trap '[ $? = 0 ] || cat /scratch/log >&2' EXIT
export BULKHEAD_GUEST_TIMEOUT=5m
`

// machine is a state disk, which one host after another has as its /scratch.
type machine struct {
	t    *testing.T
	disk string
}

func newMachine(t *testing.T) machine {
	t.Parallel()
	return machine{t, filepath.Join(t.TempDir(), "disk")}
}

// boot runs a script on a host with these flags, and returns its lines.
func (m machine) boot(flags, script string) []string {
	m.t.Helper()
	var stderr bytes.Buffer
	args := append(strings.Fields(flags), "--state-disk", m.disk, "--", "bash", "-euc", prelude+script)
	cmd := exec.CommandContext(m.t.Context(), filepath.Join(os.Getenv("BULKHEAD_BUILT"), "bin/bulkhead-emulate"), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(m.t, err, "%s\n%s", out, &stderr)
	return strings.Split(strings.TrimSuffix(string(out), "\n"), "\n")
}

func TestSnapshotUnderAModelResumesOnAnotherCPU(t *testing.T) {
	m := newMachine(t)
	m.boot("--cpu haswell", `
		for model in host v2 v3; do
			new run --cold --memory 64M --cpu-model $model --save $model -- sh -c "echo $model >/dev/shm/mark"
		done`)
	// Go chooses its SHA-256 by the CPU's features, so a wrong one would stop shasum.
	const resume = `for model in host v2 v3; do new run --from $model -- shasum -a 256 /dev/shm/mark 2>&1 || true; done`
	const (
		host = "d329be9e3aea365ba02a318d9392e22abd64076bb7e33eaaacd8b3f29b7f6de8 /dev/shm/mark"
		v2   = "81db67b6a5702b9b68f0016f061c409bf3fb16d062fc854d1b424bb4e9c28c56 /dev/shm/mark"
		v3   = "1875add404b2a01dbb52d1e58dee41d1f480be457a34bd7e1bd2a69d53f35db3 /dev/shm/mark"
	)
	older := m.boot("--cpu sandybridge", resume)
	require.Len(t, older, 3)
	assert.Regexp(t, `lacks what the guest needs: .*avx2`, older[0])
	assert.Equal(t, v2, older[1])
	assert.Regexp(t, `lacks what the guest needs: .*avx2.*, of x86-64-v3`, older[2])
	assert.Equal(t, []string{host, v2, v3}, m.boot("--cpu broadwell --linux backports", resume))
}

// The first release could store a guest on Intel, but not restore it.
func TestReleasedSnapshotRestoresOnIntel(t *testing.T) {
	assert.Equal(t, []string{"kept"}, newMachine(t).boot("--cpu intel", `
		old run --cold --memory 64M --save first -- sh -c 'echo kept >/dev/shm/mark'
		new run --from first -- cat /dev/shm/mark`))
}

func TestWhatTheFirstReleaseStoredOpensWhole(t *testing.T) {
	m := newMachine(t)
	got := m.boot("", `
		serve "$BULKHEAD_RELEASED" --remote /scratch/remote
		old volume create data --size 16M >/dev/null
		old key create ci >/scratch/key
		for name in live moved; do
			old create --memory 128M --allow 'example.com methods=POST' --timeout 24h --label a=b >/scratch/$name
			old exec $(</scratch/$name) -- sh -c "echo $name >/dev/shm/mark"
		done
		old create --memory 128M -v data:/data >/scratch/local
		old exec $(</scratch/local) -- sh -c 'echo local >/data/mark'
		old snapshot create $(</scratch/live) first >/dev/null
		old suspend $(</scratch/moved) $(</scratch/local)
		described() { $1 ls --json | grep -E '"(id|state|deadline|port_token|a|bulkhead.*)":' | sort; }
		described old >/scratch/before
		stop

		serve "$BULKHEAD_BUILT" --remote /scratch/remote
		described new | diff - /scratch/before >&2
		new exec $(</scratch/live) -- wget -O /dev/null http://example.com/ 2>&1 | grep -q 403
		new exec $(</scratch/live) -- cat /dev/shm/mark
		new exec $(new fork $(</scratch/live)) -- cat /dev/shm/mark
		new stats $(</scratch/live) 2>&1 || true
		cp -r "$BULKHEAD_BUILT"/lib/bulkhead /dev/shm/mixed
		cp "$BULKHEAD_RELEASED"/lib/bulkhead/bulkhead-vmm /dev/shm/mixed
		BULKHEAD_ASSETS=/dev/shm/mixed new run true 2>&1 || true
		stop`)
	require.Len(t, got, 4)
	assert.Equal(t, []string{"live", "live"}, got[:2], "a VMM of that release is adopted")
	assert.Contains(t, got[2], "of an earlier release")
	assert.Contains(t, got[3], "control protocol 1", "but never started")

	assert.Equal(t, []string{"moved", "local", "live", "3"}, m.boot("", `
		serve "$BULKHEAD_BUILT" --remote /scratch/remote --listen 127.0.0.1:3000
		new resume $(</scratch/moved) $(</scratch/local)
		new exec $(</scratch/moved) -- cat /dev/shm/mark
		new exec $(</scratch/local) -- cat /data/mark
		new exec $(new create --from first) -- cat /dev/shm/mark
		BULKHEAD_API_KEY=$(</scratch/key) new ls --daemon http://127.0.0.1:3000 >/dev/null
		new ls | grep -c running
		stop`), "after a reboot")
}

// These are the commands of the first release's manual, with the default root for its images.
// Each runs under that release and under this one, and must say the same.
func TestTheFirstReleasesCommandsWorkUnchanged(t *testing.T) {
	const manual = `
		cd /scratch
		bulkhead run -- uname -s
		echo 'echo job' | bulkhead run --timeout 5m --memory 1G -u nobody -- sh
		mkdir -p src rootfs; echo source | tee src/file >rootfs/file
		(cd src; bulkhead run --copy .:/src -w /src --output /src/out:out -- sh -c 'mkdir out; cp file out/'; cat out/file)
		bulkhead run --save ready -- sh -c 'echo saved >/mark'
		bulkhead run --from ready -- cat /mark
		bulkhead template ls | cut -d' ' -f1
		printf 'version 1\nallow *.example.com methods=GET,HEAD\ndeny admin.example.com\n' >agent.policy
		TOKEN=0123456789 bulkhead run --policy agent.policy --secret TOKEN@api.example.com --audit audit.jsonl -- \
			wget http://admin.example.com/ 2>&1 | grep denied
		grep -c -m1 '"kind":"dns","allowed":false' audit.jsonl

		bulkhead serve --listen 127.0.0.1:3000 --allow public --deny '*.example.org' --registry registry.example.com \
			--template base=,memory=128M --template warm=snapshot:ready 2>>log &
		until bulkhead ls >/dev/null 2>&1; do sleep 1; done
		id=$(bulkhead create --timeout 1h)
		bulkhead exec "$id" -- uname -s
		bulkhead cp src "$id":/src; bulkhead cp "$id":/src/file back; cat back
		bulkhead exec "$(bulkhead create --from warm)" -- cat /mark
		bulkhead snapshot create "$id" good; bulkhead snapshot rollback "$id" good; bulkhead snapshot rm good
		bulkhead pause "$id"; bulkhead suspend "$id"; bulkhead resume "$id"
		bulkhead fork "$id" -n 2 | wc -l
		BULKHEAD_API_KEY=$(bulkhead key create dev) BULKHEAD_DAEMON=http://127.0.0.1:3000 bulkhead ls --json
		# With a daemon on it, root's own commands still use the state folder.
		bulkhead volume create --size 8G cache
		bulkhead run -v cache:/cache -- cp /etc/passwd /cache/
		bulkhead run -v cache:/cache:ro -- ls /cache/passwd
		bulkhead volume rm cache
		bulkhead image import ./rootfs base:1 >/dev/null
		tar -C rootfs -c . | bulkhead image import - app:1 >/dev/null
		bulkhead image ls | cut -d' ' -f1
		bulkhead image rm app:1 base:1
		bulkhead template rm ready
		bulkhead rm $(bulkhead ls -q)
		kill $!; wait $!`
	m := newMachine(t)
	said := func(tree string) []string {
		return machine{t, m.disk + tree}.boot("", `PATH=$`+tree+`/bin:$PATH`+manual)
	}
	want := said("BULKHEAD_RELEASED")
	require.Len(t, want, 18)
	assert.Equal(t, want, said("BULKHEAD_BUILT"))
}
