// Package work is what the benchmarks have a process do, in a guest or on the host.
package work

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"
)

const mib = 1 << 20

// Worker holds memory that is aligned and already touched, so that no task pays for it.
type Worker struct {
	in     io.Reader
	out    io.Writer
	buffer []byte
	held   []byte
}

// Each task takes a count, mostly of MiB, and perhaps one more argument.
var tasks = map[string]func(w *Worker, n int, arg string) error{
	"dirty":   (*Worker).dirty,
	"compute": (*Worker).Compute,
	"walk":    (*Worker).Walk,
	"get":     (*Worker).get,
	"fill":    func(_ *Worker, n int, _ string) error { return writeHeap(n, 1) },
	"scatter": func(_ *Worker, n int, _ string) error { return writeHeap(n, 8) },
	"churn":   (*Worker).churn,
	"tick":    (*Worker).tick,
	"gap":     (*Worker).gap,
	"send":    func(w *Worker, n int, _ string) error { return w.write(w.out, n) },
	"drain":   func(w *Worker, n int, _ string) error { return w.read(w.in, n) },
	"write":   onDisk(func(w *Worker, f *os.File, n int) error { return w.write(f, n) }),
	"read":    onDisk(func(w *Worker, f *os.File, n int) error { return w.read(f, n) }),
	"upload":  func(w *Worker, n int, address string) error { return w.exchange(address, n, 0) },
	"fetch":   func(w *Worker, n int, address string) error { return w.exchange(address, 0, n) },
}

// Serve does a task for each line of in, and answers with an empty line.
func Serve(in io.Reader, out io.Writer) (err error) {
	lines := bufio.NewReader(in)
	w := &Worker{in: lines, out: out}
	for w.buffer, err = pages(mib); err == nil; {
		var line string
		if line, err = lines.ReadString('\n'); err == nil {
			err = w.do(line)
		} else if errors.Is(err, io.EOF) {
			return nil
		}
	}
	return err
}

func (w *Worker) do(line string) error {
	words := append(strings.Fields(line), "", "", "")
	n, err := strconv.Atoi(words[1])
	if tasks[words[0]] == nil || err != nil {
		return fmt.Errorf("%q is no task", line)
	}
	if err := tasks[words[0]](w, n, words[2]); err != nil {
		return fmt.Errorf("%s: %w", words[0], err)
	}
	_, err = fmt.Fprintln(w.out)
	return err
}

// pages returns memory that has no page of zeros.
func pages(size int) ([]byte, error) {
	memory, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	for i := 0; i < len(memory); i += os.Getpagesize() {
		memory[i] = 1
	}
	return memory, err
}

func (w *Worker) hold(n int) (err error) {
	if len(w.held) != n*mib {
		if err = w.Close(); err == nil {
			w.held, err = pages(n * mib)
		}
	}
	return err
}

// Close releases the memory of Compute and Walk.
func (w *Worker) Close() error {
	if w.held == nil {
		return nil
	}
	defer func() { w.held = nil }()
	return syscall.Munmap(w.held)
}

// dirty writes to every page of n MiB.
func (w *Worker) dirty(n int, _ string) error {
	err := w.hold(n)
	for i := 1; i < len(w.held); i += os.Getpagesize() {
		w.held[i]++
	}
	return err
}

func xorshift(x uint64) uint64 {
	x ^= x << 13
	x ^= x >> 7
	return x ^ x<<17
}

// Compute takes n × 2^20 steps that touch no memory.
func (w *Worker) Compute(n int, _ string) error {
	x := uint64(1)
	for range n * mib {
		x = xorshift(x)
	}
	if x == 0 {
		return errors.New("the generator reached zero")
	}
	return nil
}

// Walk writes 2^20 times at random in n MiB, a power of two. On hardware that shows
// what a second level of page tables costs.
func (w *Worker) Walk(n int, _ string) error {
	if err := w.hold(n); err != nil {
		return err
	}
	x := uint64(1)
	for range mib {
		x = xorshift(x)
		w.held[x&uint64(len(w.held)-1)]++
	}
	return nil
}

func (w *Worker) write(to io.Writer, n int) (err error) {
	for ; err == nil && n > 0; n-- {
		_, err = to.Write(w.buffer)
	}
	return err
}

func (w *Worker) read(from io.Reader, n int) (err error) {
	for ; err == nil && n > 0; n-- {
		_, err = io.ReadFull(from, w.buffer)
	}
	return err
}

// onDisk opens a file past the guest's page cache.
func onDisk(use func(*Worker, *os.File, int) error) func(*Worker, int, string) error {
	return func(w *Worker, n int, path string) error {
		f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|syscall.O_DIRECT, 0o644)
		if err != nil {
			return err
		}
		return errors.Join(use(w, f, n), f.Close())
	}
}

// exchange sends and then receives some MiB, from a server that calls Answer.
func (w *Worker) exchange(address string, up, down int) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.Write([]byte{byte(up), byte(down)}); err != nil {
		return err
	}
	if err := errors.Join(w.write(conn, up), w.read(conn, down)); err != nil {
		return err
	}
	_, err = io.ReadFull(conn, w.buffer[:1])
	return err
}

// Answer serves the tasks upload and fetch, one at a time, until listener is closed.
func Answer(listener net.Listener) {
	w := &Worker{buffer: make([]byte, mib)}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		// The guest notices any failure.
		var sizes [2]byte
		if _, err := io.ReadFull(conn, sizes[:]); err == nil && w.read(conn, int(sizes[0])) == nil && w.write(conn, int(sizes[1])) == nil {
			_, _ = conn.Write(sizes[:1])
		}
		_ = conn.Close()
	}
}

// get fetches url n times, each on a new connection.
func (w *Worker) get(n int, url string) error {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	for range n {
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, w.buffer)
		if _ = response.Body.Close(); err != nil || response.StatusCode != http.StatusOK {
			return fmt.Errorf("status %s: %w", response.Status, err)
		}
	}
	return nil
}
