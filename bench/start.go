package bench

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/machine"
)

const greeting = "ready"

// firstOutput notes when it is first written to.
type firstOutput struct {
	at   time.Time
	text []byte
}

func (w *firstOutput) Write(p []byte) (int, error) {
	if w.at.IsZero() {
		w.at = time.Now()
	}
	w.text = append(w.text, p...)
	return len(p), nil
}

// echo returns when its output arrived.
func (s *session) echo(box *bulkhead.Sandbox) (time.Time, error) {
	var out firstOutput
	cmd := box.Command(s.ctx, "/echo", greeting)
	cmd.Stdout = &out
	err := cmd.Run()
	if err == nil && string(out.text) != greeting+"\n" {
		err = fmt.Errorf("echo printed %q", out.text)
	}
	return out.at, err
}

// start is a trial from the call of Create to the first output of echo.
func (s *session) start(name string, engine *bulkhead.Engine, spec bulkhead.Spec) trial {
	return trial{name, "ms", func() (float64, error) {
		if err := engine.Warm(s.ctx, spec); err != nil {
			return 0, err
		}
		time.Sleep(10 * time.Millisecond) // for a new spare to fall idle
		began := time.Now()
		box, err := engine.Create(s.ctx, spec)
		if err != nil {
			return 0, err
		}
		at, err := s.echo(box)
		return milliseconds(at.Sub(began)), errors.Join(err, box.Close())
	}}
}

func measureBoot(s *session) error {
	engine, err := s.open(false, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	small := s.spec(128)
	small.Cold = true
	large := small
	if large.RootFS, err = s.paddedRoot(16 << 30); err != nil {
		return err
	}
	trials := []trial{s.start("boot/cold", engine, small), s.start("boot/cold/root=16GiB", engine, large)}
	if qemu, err := exec.LookPath("qemu-system-x86_64"); err == nil {
		trials = append(trials, trial{"boot/qemu-microvm", "ms", func() (float64, error) { return s.bootQEMU(qemu) }})
	} else {
		s.report.Notes = append(s.report.Notes, "QEMU was not measured: "+err.Error())
	}
	return s.sample(trials...)
}

// paddedRoot returns the usual root on a much larger disk.
func (s *session) paddedRoot(size int64) (string, error) {
	path := filepath.Join(s.options.Config.StateDir, "padded.erofs")
	disk, err := os.ReadFile(s.asset("bench.erofs"))
	if err != nil {
		return "", err
	}
	return path, errors.Join(os.WriteFile(path, disk, 0o600), os.Truncate(path, size))
}

// bootQEMU times the same kernel from QEMU's start to the output of echo as init,
// on the leanest machine that its documentation describes. It has no jail, agent
// or writable disk to set up.
func (s *session) bootQEMU(qemu string) (float64, error) {
	arguments := "console=ttyS0 reboot=t panic=-1 no_timer_check tsc=reliable swiotlb=noforce noreplace-smp " +
		machine.KernelArguments + " init=/echo " + greeting // Linux passes an unknown word on to init
	cmd := exec.CommandContext(s.ctx, qemu, "-M", "microvm,x-option-roms=off,pit=off,pic=off,rtc=off,acpi=off",
		"-enable-kvm", "-cpu", "host,kvm-pv-eoi=off", "-m", "128m", "-smp", "1", "-nodefaults", "-no-user-config", "-display", "none",
		"-no-reboot", "-serial", "stdio", "-kernel", s.asset("vmlinux"), "-append", arguments,
		"-drive", "id=root,if=none,format=raw,readonly=on,file="+strings.ReplaceAll(s.asset("bench.erofs"), ",", ",,"),
		"-device", "virtio-blk-device,drive=root")
	var log bytes.Buffer
	cmd.Stderr = &log
	console, err := cmd.StdoutPipe()
	if err != nil {
		return 0, err
	}
	began := time.Now()
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	timeout := time.AfterFunc(10*time.Second, func() { _ = cmd.Process.Kill() })
	var took time.Duration
	var seen bytes.Buffer
	for lines := bufio.NewScanner(io.TeeReader(console, &seen)); took == 0 && lines.Scan(); {
		if strings.HasPrefix(lines.Text(), greeting) {
			took = time.Since(began)
		}
	}
	timeout.Stop()
	_, _ = cmd.Process.Kill(), cmd.Wait() // only its output matters
	if took == 0 {
		return 0, fmt.Errorf("QEMU's guest did not reach init: %s%s", &log, &seen)
	}
	return milliseconds(took), nil
}

func measureCreate(s *session) error {
	ready, err := s.open(true, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	bare, err := s.open(false, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	online := s.spec(128)
	online.Policy = &bulkhead.Policy{Allow: []bulkhead.Rule{{Host: "example.com"}, {Host: "*.example.com"}}}
	return s.sample(
		s.start("create/spare", ready, s.spec(128)),
		s.start("create/no-spare", bare, s.spec(128)),
		s.start("create/spare/network", ready, online),
		s.start("create/spare/memory=256MiB", ready, s.spec(256)),
		s.start("create/spare/memory=2GiB", ready, s.spec(2048)),
	)
}

func measureCommand(s *session) error {
	box, err := s.sandbox(s.spec(128), bulkhead.Upstream{})
	if err != nil {
		return err
	}
	return s.sample(timed("command/round-trip", func() error {
		_, err := s.echo(box)
		return err
	}))
}
