package emulate

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

const (
	// Both allow for a machine that is badly overloaded.
	bootPatience   = 15 * time.Minute
	signalPatience = 15 * time.Second

	// As QEMU enters or leaves a nested guest, it can lose the news that its timer has
	// raised an interrupt. The CPU then halts until some other interrupt comes.
	nudgeEvery = 500 * time.Millisecond
)

// supervisor follows one job from outside the host.
type supervisor struct {
	machine  *machine
	job      job
	control  *gob.Encoder
	requests chan request
	drained  chan error // one result for each output stream
	started  bool
	restore  func() // takes the terminal out of raw mode

	patience <-chan time.Time // fires when the host has been silent for too long
}

func supervise(m *machine, j job, signals <-chan os.Signal, timeout time.Duration) (int, error) {
	s := &supervisor{
		machine: m, job: j, control: gob.NewEncoder(m.ports[portControl]),
		requests: make(chan request, 64), drained: make(chan error, 2),
		restore: func() {}, patience: time.After(bootPatience),
	}
	defer func() { s.restore() }()
	done := make(chan struct{})
	defer close(done)
	reports := s.readReports(done)
	go s.copyOutput(os.Stdout, portStdout)
	go s.copyOutput(os.Stderr, portStderr)

	var deadline, cutOff <-chan time.Time
	if timeout > 0 {
		deadline = time.After(timeout)
	}
	timedOut := fmt.Errorf("timed out after %v", timeout)

	var exit *report
	var outputErr error
	for open := cap(s.drained); exit == nil || open > 0; {
		select {
		case r, ok := <-reports:
			switch {
			case !ok:
				return StatusFailed, m.failure("the emulated host died")
			case r.Event == eventExited:
				exit, reports, s.patience = &r, nil, nil
			default:
				if err := s.advance(r.Event, done); err != nil {
					return StatusFailed, err
				}
			}
		case err := <-s.drained:
			open--
			outputErr = errors.Join(outputErr, err)
		case sig := <-signals:
			switch {
			case sig == syscall.SIGWINCH && j.Terminal:
				s.send(request{Resize: new(windowSize())})
			case !slices.Contains(forwarded, sig):
			case !s.started || exit != nil:
				return statusSignal + int(sig.(syscall.Signal)), nil
			default:
				s.send(request{Signal: sig.(syscall.Signal)})
				if s.patience == nil {
					s.patience = time.After(signalPatience)
				}
			}
		case <-deadline:
			if !s.started || exit != nil {
				return StatusTimeout, timedOut
			}
			// Ending the command, not the host, gets its output and disk flushed.
			s.send(request{Signal: syscall.SIGKILL})
			cutOff = time.After(signalPatience)
		case <-cutOff:
			return StatusTimeout, timedOut
		case <-s.patience:
			return StatusFailed, m.failure("the emulated host does not answer")
		}
	}
	switch {
	case cutOff != nil:
		return StatusTimeout, timedOut
	case exit.Problem != "":
		return exit.Status, errors.New(exit.Problem)
	case outputErr != nil:
		return StatusFailed, outputErr
	}
	return exit.Status, nil
}

func (s *supervisor) advance(e event, done <-chan struct{}) error {
	switch e {
	case eventBooted:
		s.job.Now, s.job.Modules, s.job.Window = time.Now(), s.machine.kernel.modules(), windowSize()
		go s.writeControl(s.job, done)
	case eventStarted:
		s.started, s.patience = true, nil
		if s.job.Terminal {
			cooked, err := term.MakeRaw(syscall.Stdin)
			if err != nil {
				return fmt.Errorf("put the terminal in raw mode: %w", err)
			}
			s.restore = func() { _ = term.Restore(syscall.Stdin, cooked) }
		}
		// It fails only when the host is gone, which the control port reports.
		go func() { _ = sendStream(s.machine.ports[portStdin], os.Stdin) }()
	case eventSignalled:
		s.patience = nil
	}
	return nil
}

// send never blocks. The queue fills only if the host has hung.
func (s *supervisor) send(r request) {
	select {
	case s.requests <- r:
	default:
	}
}

func (s *supervisor) writeControl(j job, done <-chan struct{}) {
	var nudges <-chan time.Time
	if s.machine.losesTimer {
		nudges = time.Tick(nudgeEvery)
	}
	for err := s.control.Encode(j); err == nil; {
		select {
		case <-nudges:
			err = s.control.Encode(request{})
		case r := <-s.requests:
			err = s.control.Encode(r)
		case <-done:
			return
		}
	}
}

// readReports closes its result when the host is gone.
func (s *supervisor) readReports(done <-chan struct{}) <-chan report {
	reports := make(chan report)
	go func() {
		defer close(reports)
		for control := gob.NewDecoder(s.machine.ports[portControl]); ; {
			var r report
			if control.Decode(&r) != nil {
				return
			}
			select {
			case reports <- r:
			case <-done:
				return
			}
		}
	}()
	return reports
}

func (s *supervisor) copyOutput(dst *os.File, port int) {
	var writeErr error
	err := receiveStream(dst, s.machine.ports[port], func(err error) {
		// The command learns of a closed pipe as it would here, by SIGPIPE.
		s.send(request{Broken: port})
		if !errors.Is(err, syscall.EPIPE) {
			writeErr = err
		}
	})
	s.drained <- errors.Join(writeErr, err)
}

// windowSize is zero without a terminal.
func windowSize() window {
	size, err := unix.IoctlGetWinsize(syscall.Stdout, unix.TIOCGWINSZ)
	if err != nil {
		return window{}
	}
	return window{Rows: size.Row, Cols: size.Col}
}
