package main

import (
	"context"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

func run(ctx context.Context, args []string) error {
	began := time.Now()
	var system syscall.Sysinfo_t
	if err := syscall.Sysinfo(&system); err != nil {
		return os.NewSyscallError("sysinfo", err)
	}
	s, err := readSettings(args, os.Getenv, runtime.NumCPU(), system.Totalram*uint64(system.Unit))
	if err != nil {
		return err
	}
	out, err := filepath.Abs("out")
	if err != nil {
		return err
	}
	binDir, err := os.MkdirTemp(filepath.Join(out, "work"), "tests.")
	if err != nil {
		return err
	}
	defer os.RemoveAll(binDir)

	r := &report{out: os.Stdout, verbose: s.verbose}
	p := &plan{
		settings: s, out: out,
		find: func(tag string, patterns ...string) ([]*testPackage, error) {
			return findPackages(ctx, tag, patterns, binDir)
		},
		hasKVM: sync.OnceValue(func() bool { return kvmIsUsable(ctx, out, r) }),
	}
	if err := p.addKinds(); err != nil {
		return err
	}
	buildAll(ctx, p, r)
	worker, err := copySelf(binDir)
	if err != nil {
		return err
	}

	timesFile := filepath.Join(out, "work", "test-times.json")
	if s.soak {
		timesFile = filepath.Join(out, "work", "soak-times.json")
	}
	kept := loadTimes(timesFile)
	for _, j := range p.jobs {
		j.expected = kept.expect(j)
	}
	start := func(ctx context.Context, where place) (*host, error) {
		return startHost(ctx, where, where.silence(), p.workerCommand(where, worker))
	}
	(&pool{slots: s.slots, start: start, report: r}).run(ctx, p.jobs)

	passed, err := r.finish(time.Since(began))
	return errors.Join(context.Cause(ctx), err, passed.save(timesFile))
}

// buildAll reports a program that does not compile as a failed job, and lets the rest run.
func buildAll(ctx context.Context, p *plan, r *report) {
	var mu sync.Mutex
	var builds errgroup.Group
	builds.SetLimit(runtime.NumCPU())
	for _, program := range slices.Sorted(maps.Keys(p.builds)) {
		builds.Go(func() error {
			if log, err := p.build(ctx, program); err != nil {
				args := p.builds[program]
				r.add(result{job: &job{name: "the build of " + args[len(args)-1]}, log: string(log), err: err})
				mu.Lock()
				defer mu.Unlock()
				p.drop(program)
			}
			return nil
		})
	}
	_ = builds.Wait() // each reports its own failure
}

// copySelf makes a worker that the next build of this program leaves alone.
func copySelf(dir string) (string, error) {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "runtests")
	return path, os.WriteFile(path, self, 0o755)
}

// workerCommand starts a worker at a place. Its variables are arguments, since sudo would drop them.
func (p *plan) workerCommand(where place, worker string) []string {
	flag := func(set bool) string {
		if set {
			return "1"
		}
		return ""
	}
	command := []string{
		"env", "PATH=" + filepath.Join(p.out, "bin") + ":" + os.Getenv("PATH"),
		"BULKHEAD_ASSETS=" + filepath.Join(p.out, "lib", "bulkhead"), "BULKHEAD_FIXTURES=" + filepath.Join(p.out, "fixtures"),
		"BULKHEAD_SOAK=" + flag(p.soak), "BULKHEAD_FULL=" + flag(p.full), "BULKHEAD_TEST_HOST=" + where.flags,
		worker, workerArg,
	}
	// The caller's folders would be on the emulated host's slow root, or hold real sandboxes.
	unset := []string{"env", "-u", "TMPDIR", "-u", "BULKHEAD_STATE"}
	if where.kind == onKVM {
		return asRoot(slices.Concat(unset, command))
	}
	emulator := []string{filepath.Join(p.out, "bin", "bulkhead-emulate")}
	if !where.intel() {
		emulator = append(emulator, "--memory", p.memory)
	}
	return slices.Concat(unset, emulator, strings.Fields(where.flags), []string{"--"}, command)
}

func asRoot(command []string) []string {
	if os.Geteuid() == 0 {
		return command
	}
	return append([]string{"sudo"}, command...)
}

var virtualisationFlag = regexp.MustCompile(`\b(vmx|svm)\b`)

func kvmIsUsable(ctx context.Context, out string, r *report) bool {
	// Without these flags the answer is known, and needs no password for sudo.
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	doctor := asRoot([]string{filepath.Join(out, "bin", "bulkhead"), "doctor"})
	if virtualisationFlag.Match(cpus) && exec.CommandContext(ctx, doctor[0], doctor[1:]...).Run() == nil {
		return true
	}
	r.say(`This machine cannot run sandboxes itself (see "out/bin/bulkhead doctor"), so the tests use the slower emulated host`)
	return false
}
