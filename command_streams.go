package bulkhead

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"sync"
)

const (
	maxOutput     = 256 << 20
	maxKeptStderr = 32 << 10
)

// Output runs the command and returns its standard output, up to 256 MiB. Unless
// Stderr is set, an [*ExitError] has the end of its standard error.
func (c *Cmd) Output() ([]byte, error) {
	if c.Stdout != nil {
		return nil, fmt.Errorf("%w call: Stdout is set already", ErrInvalid)
	}
	stdout, stderr := &capture{limit: maxOutput}, &capture{limit: maxKeptStderr, tail: true}
	c.Stdout = stdout
	if c.Stderr == nil {
		c.Stderr = stderr
	}
	err := c.Run()
	if exit, ok := errors.AsType[*ExitError](err); ok {
		exit.Stderr = stderr.bytes()
	}
	return stdout.bytes(), err
}

// CombinedOutput runs the command and returns its standard output and error
// together, up to 256 MiB. Each keeps its order, but the two may not.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	if c.Stdout != nil || c.Stderr != nil {
		return nil, fmt.Errorf("%w call: Stdout or Stderr is set already", ErrInvalid)
	}
	both := &capture{limit: maxOutput}
	c.Stdout, c.Stderr = both, both
	err := c.Run()
	return both.bytes(), err
}

// StdinPipe returns a pipe to the command's input. Call it before Start.
func (c *Cmd) StdinPipe() (io.WriteCloser, error) {
	if c.Stdin != nil || c.Process != nil {
		return nil, fmt.Errorf("%w call: Stdin is set, or the command has been started", ErrInvalid)
	}
	r, w := io.Pipe()
	c.Stdin, c.pipes = r, append(c.pipes, r)
	return w, nil
}

// StdoutPipe returns a pipe from the command's output. Call it before Start, and
// read it to its end before Wait.
func (c *Cmd) StdoutPipe() (io.ReadCloser, error) { return c.outputPipe(&c.Stdout) }

// StderrPipe is StdoutPipe for standard error. If there are both, read them at once.
func (c *Cmd) StderrPipe() (io.ReadCloser, error) { return c.outputPipe(&c.Stderr) }

func (c *Cmd) outputPipe(stream *io.Writer) (io.ReadCloser, error) {
	if *stream != nil || c.Process != nil {
		return nil, fmt.Errorf("%w call: the stream is set, or the command has been started", ErrInvalid)
	}
	r, w := io.Pipe()
	*stream, c.pipes = w, append(c.pipes, w)
	return r, nil
}

func (c *Cmd) closePipes() {
	for _, pipe := range c.pipes {
		_ = pipe.Close()
	}
}

// capture collects output. Past its limit it fails, or with tail keeps the end.
type capture struct {
	limit int
	tail  bool

	mu   sync.Mutex
	data bytes.Buffer
}

func (c *capture) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.tail && c.data.Len()+len(p) > c.limit {
		return 0, fmt.Errorf("it has more than %d bytes: %w", c.limit, ErrLimit)
	}
	c.data.Write(p)
	c.data.Next(max(c.data.Len()-c.limit, 0))
	return len(p), nil
}

func (c *capture) bytes() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.data.Bytes()
}
