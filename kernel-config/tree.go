package kernelconfig

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// tree is the kernel's source during one build.
type tree struct {
	dir      string
	log      *os.File
	progress io.Writer
}

func (t *tree) unpack(ctx context.Context, src *source) error {
	fmt.Fprintln(t.progress, "Unpacking", src.Name())
	cmd := command(ctx, "tar", "-xf", "/proc/self/fd/3", "--strip-components=1", "--no-same-owner")
	cmd.ExtraFiles = []*os.File{src.File}
	if err := t.run(ctx, "unpack", cmd, io.Discard); err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(t.dir, "arch", "x86", "Kconfig")); err != nil {
		return fmt.Errorf("%w: %q has no arch/x86/Kconfig in its top folder", ErrNoSource, src.Name())
	}
	return nil
}

// configure lays config over the smallest configuration there is.
func (t *tree) configure(ctx context.Context, config string) error {
	fmt.Fprintln(t.progress, "Configuring the kernel")
	wanted, err := parseSettings(config)
	if err != nil {
		return err
	}
	base, err := t.makeConfig(ctx, "tinyconfig")
	if err != nil {
		return err
	}
	wanted.adaptTo(base)
	maps.DeleteFunc(base, func(name, _ string) bool { return wanted[name] != "" })
	// Ours go last: of two members of one choice, Kconfig takes the later.
	merged := base.String() + wanted.String()
	if err := os.WriteFile(filepath.Join(t.dir, ".config"), []byte(merged), 0o644); err != nil {
		return err
	}
	final, err := t.makeConfig(ctx, "olddefconfig")
	if err != nil {
		return err
	}
	return wanted.checkKept(final)
}

func (t *tree) makeConfig(ctx context.Context, target string) (settings, error) {
	if err := t.run(ctx, "configure", command(ctx, "make", target), io.Discard); err != nil {
		return nil, err
	}
	text, err := os.ReadFile(filepath.Join(t.dir, ".config"))
	if err != nil {
		return nil, err
	}
	return parseSettings(string(text))
}

func (t *tree) compile(ctx context.Context) error {
	// GOMAXPROCS heeds a container's CPU limit. More jobs than this would only take memory.
	jobs := min(runtime.GOMAXPROCS(0), 64)
	fmt.Fprintf(t.progress, "Compiling the kernel, %d files at a time (minutes, once)\n", jobs)
	m := &meter{out: t.progress, start: time.Now()}
	header := filepath.Join(t.dir, "bulkhead.h")
	if err := os.WriteFile(header, sharedText, 0o644); err != nil {
		return err
	}
	if err := t.run(ctx, "compile", command(ctx, "make", "-j", strconv.Itoa(jobs), "KCFLAGS=-include "+header, "vmlinux"), m); err != nil {
		return err
	}
	m.report()
	return nil
}

// run logs a step's output. If the step fails, the error has the end of what it
// wrote to standard error, where the cause is not buried under other jobs' lines.
func (t *tree) run(ctx context.Context, step string, cmd *exec.Cmd, watch io.Writer) error {
	var complaint tail
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.dir, io.MultiWriter(t.log, watch), io.MultiWriter(&complaint, t.log)
	err := run(cmd)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("%s the kernel: %w", step, ctx.Err())
	}
	return fmt.Errorf("%s the kernel: %w; %s ends:\n%s", step, err, t.log.Name(), strings.TrimSpace(string(complaint)))
}

const tailSize = 4 << 10

// tail keeps the last lines written to it.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	*t = append(*t, p...)
	if extra := len(*t) - tailSize; extra > 0 {
		*t = (*t)[extra+bytes.IndexByte((*t)[extra:], '\n')+1:]
	}
	return len(p), nil
}

const reportEvery = 20 * time.Second

// meter counts make's steps, a line each, and reports now and then.
type meter struct {
	out      io.Writer
	start    time.Time
	steps    int
	reported time.Duration
}

func (m *meter) Write(p []byte) (int, error) {
	m.steps += bytes.Count(p, []byte("\n"))
	if time.Since(m.start)-m.reported >= reportEvery {
		m.report()
	}
	return len(p), nil
}

func (m *meter) report() {
	m.reported = time.Since(m.start)
	fmt.Fprintf(m.out, "  %d files after %v\n", m.steps, m.reported.Round(time.Second))
}
