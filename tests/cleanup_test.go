//go:build host

package tests

import (
	"crypto/rand"
	"fmt"
	"io/fs"
	mathrand "math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// plot is a state folder and a cgroup that only one test uses, so that it can
// count what is in them.
type plot struct {
	t             *testing.T
	state, cgroup string
}

func newPlot(t *testing.T) *plot {
	p := &plot{t, t.TempDir(), "/bulkhead-test-" + rand.Text()}
	t.Cleanup(func() {
		_ = os.Remove(p.jails()) // absent if no sandbox was made
		assert.NoError(t, os.Remove(filepath.Dir(p.jails())))
	})
	return p
}

func (p *plot) jails() string { return "/sys/fs/cgroup" + p.cgroup + "/bulkhead-jails" }

func (p *plot) config() bulkhead.Config {
	return bulkhead.Config{StateDir: p.state, CgroupParent: p.cgroup}
}

func (p *plot) run(args ...string) *exec.Cmd {
	return command(p.t, append([]string{"run", "--memory=128M", "--state", p.state, "--cgroup-parent", p.cgroup}, args...)...)
}

func (p *plot) processes() (pids []int) {
	lists, _ := filepath.Glob(p.jails() + "/*/cgroup.procs")
	for _, list := range lists {
		text, _ := os.ReadFile(list) // it may just have gone
		for field := range strings.FieldsSeq(string(text)) {
			pid, _ := strconv.Atoi(field)
			pids = append(pids, pid)
		}
	}
	return pids
}

type survey struct {
	Processes      []int
	Cgroups, Files []string
	Mounts         string
}

func (p *plot) survey() (s survey) {
	s.Processes, s.Mounts = p.processes(), hostFile(p.t, "/proc/self/mountinfo")
	s.Cgroups, _ = filepath.Glob(p.jails() + "/*/cgroup.procs")
	require.NoError(p.t, filepath.WalkDir(p.state, func(path string, _ fs.DirEntry, err error) error {
		s.Files = append(s.Files, path)
		return err
	}))
	return s
}

// reclaim waits for the VMMs of dead engines to die unaided, and then opens an engine.
func (p *plot) reclaim() {
	awaitHost(p.t, func() bool { return len(p.processes()) == 0 })
	require.NoError(p.t, open(p.t, p.config()).Close())
}

func hostFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return strings.TrimSuffix(string(text), "\n")
}

func descriptorsOf(t *testing.T, process string) (targets []string) {
	t.Helper()
	links, err := filepath.Glob(process + "/fd/*")
	require.NoError(t, err)
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

// awaitHost waits for something that raises no event.
func awaitHost(t *testing.T, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(20 * time.Millisecond) {
		require.Less(t, time.Since(began), patience)
	}
}

func timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}

func TestKillsAtRandomPointsLeaveNothing(t *testing.T) {
	p := newPlot(t)
	whole := func(args ...string) time.Duration {
		return timed(func() { require.Equal(t, result{}, finish(t, p.run(args...))) })
	}
	// The first run makes the boot cache too.
	first := whole("true")
	restore := whole("true")
	// The gateway's certificate authority is made once, and stays.
	engine := open(t, p.config())
	require.NoError(t, engine.Warm(t.Context(), bulkhead.Spec{Cold: true, Policy: &bulkhead.Policy{}}))
	require.NoError(t, engine.Close())
	baseline := p.survey()
	killSoon := func(cmd *exec.Cmd, limit time.Duration) {
		time.Sleep(mathrand.N(limit))
		require.NoError(t, cmd.Process.Kill())
		require.EqualError(t, cmd.Wait(), "signal: killed")
	}

	t.Run("of a running command", func(t *testing.T) {
		cmd := p.run("sh", "-c", "echo ready; sleep 1000")
		startUntilReady(t, cmd)
		require.NoError(t, cmd.Process.Kill())
		require.Error(t, cmd.Wait())
		require.NotEmpty(t, p.survey().Cgroups)
		p.reclaim()
		require.Equal(t, baseline, p.survey())
	})

	t.Run("of the command line", func(t *testing.T) {
		for i := range rounds(sized(4, 8), 200) {
			flags := [][]string{nil, nil, {"--cold"}, {"--cold", "--allow=example.com"}}[i%4]
			cmd := p.run(append(flags, "sleep", "1000")...)
			require.NoError(t, cmd.Start())
			killSoon(cmd, restore)
			// The next run would reclaim a VMM that had outlived this one.
			awaitHost(t, func() bool { return len(p.processes()) == 0 })
		}
		p.reclaim()
		require.Equal(t, baseline, p.survey())
	})

	t.Run("of the VMM", func(t *testing.T) {
		descriptors := descriptorsOf(t, "/proc/self")
		engine := open(t, p.config())
		for range rounds(3, 100) {
			killed := make(chan struct{})
			time.AfterFunc(mathrand.N(restore/2), func() {
				defer close(killed)
				for {
					if switches, _ := filepath.Glob(p.jails() + "/*/cgroup.kill"); len(switches) > 0 && len(p.processes()) > 0 {
						assert.NoError(t, os.WriteFile(switches[0], []byte("1"), 0))
						return
					}
					time.Sleep(time.Millisecond)
				}
			})
			box, err := engine.Create(t.Context(), bulkhead.Spec{Memory: 128 * mib})
			if err == nil {
				err = box.Command(t.Context(), "sleep", "1000").Run()
				require.ErrorContains(t, err, "killed")
				require.NoError(t, box.Close())
			}
			require.Error(t, err)
			<-killed
		}
		require.NoError(t, engine.Close())
		require.Equal(t, baseline, p.survey())
		require.ElementsMatch(t, descriptors, descriptorsOf(t, "/proc/self"))
	})

	t.Run("of the making of a template", func(t *testing.T) {
		// Each size of disk needs a boot cache of its own.
		var disks []string
		for i := range rounds(1, 12) {
			disks = append(disks, fmt.Sprintf("--disk=%dM", 100+i))
		}
		for i, disk := range disks {
			cmd := p.run(disk, "sleep", "1000")
			require.NoError(t, cmd.Start())
			// Its first VMM is the one that boots the boot cache.
			awaitHost(t, func() bool { return len(p.processes()) > 0 })
			// The first kill is sure to come during the boot, and the later ones reach further.
			killSoon(cmd, restore/2+first*time.Duration(i)/time.Duration(len(disks)))
			awaitHost(t, func() bool { return len(p.processes()) == 0 })
		}
		p.reclaim()
		after := p.survey()
		require.Empty(t, after.Cgroups)
		for _, path := range after.Files {
			require.NotRegexp(t, "/(scratch|owners)/", strings.TrimPrefix(path, p.state))
		}
		for _, disk := range disks {
			whole(disk, "true")
		}
	})
}

func TestProcessesShareAStateFolder(t *testing.T) {
	p := newPlot(t)
	p.state = filepath.Join(p.state, "new")
	// They race to make the folder and the boot cache, and each reclaims as it opens.
	var all sync.WaitGroup
	for i := range rounds(2, 8) {
		all.Go(func() {
			out, err := p.run("echo", strconv.Itoa(i)).CombinedOutput()
			assert.NoError(t, err)
			assert.Equal(t, fmt.Sprintln(i), string(out))
		})
	}
	all.Wait()
	templates, err := os.ReadDir(filepath.Join(p.state, "templates"))
	require.NoError(t, err)
	require.Len(t, templates, 1)
	baseline := p.survey()

	engine := open(t, p.config())
	box := create(t, engine, bulkhead.Spec{})
	victim := p.run("sh", "-c", "echo ready; sleep 1000")
	startUntilReady(t, victim)
	users := map[uint32]bool{}
	for _, pid := range p.processes() {
		var stat syscall.Stat_t
		require.NoError(t, syscall.Stat(fmt.Sprint("/proc/", pid), &stat))
		users[stat.Uid] = true
	}
	require.Len(t, users, 2)
	require.NoError(t, victim.Process.Kill())
	require.Error(t, victim.Wait())

	require.NoError(t, open(t, p.config()).Close())
	require.Equal(t, []int{box.Info().PID}, p.processes())
	require.Len(t, p.survey().Cgroups, 1)
	require.Equal(t, "alive", output(t, box, "echo", "alive"))
	require.NoError(t, engine.Close())
	require.Equal(t, baseline, p.survey())
}
