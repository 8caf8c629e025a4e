// Command load is the work that the benchmarks give a guest.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"syscall"
)

const block = 1 << 20

// Each takes a count, and perhaps one more argument.
var loads = map[string]func(n int, arg string) error{
	"dirty": dirty,
	"send":  func(n int, _ string) error { return write(os.Stdout, n) },
	"drain": func(int, string) error { return drain(os.Stdin) },
	"write": func(n int, path string) error {
		f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|syscall.O_DIRECT, 0o644)
		if err != nil {
			return err
		}
		return write(f, n)
	},
	"read": func(_ int, path string) error {
		f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECT, 0)
		if err != nil {
			return err
		}
		return drain(f)
	},
	"get": get,
}

func main() {
	args := append(os.Args[1:], "", "", "")
	n, err := strconv.Atoi(args[1])
	if load := loads[args[0]]; load == nil {
		err = fmt.Errorf("no load is called %q", args[0])
	} else if err == nil {
		err = load(n, args[2])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// pages returns memory that is aligned, and has no page of zeros.
func pages(size int) ([]byte, error) {
	memory, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	for i := 0; i < len(memory); i += os.Getpagesize() {
		memory[i] = 1
	}
	return memory, err
}

// dirty writes to every page of n MiB for each line of its input, and answers with one.
func dirty(n int, _ string) error {
	memory, err := pages(n * block)
	for lines := bufio.NewScanner(os.Stdin); err == nil && lines.Scan(); {
		for i := 1; i < len(memory); i += os.Getpagesize() {
			memory[i]++
		}
		_, err = fmt.Println()
	}
	return err
}

func write(w io.Writer, n int) error {
	buf, err := pages(block)
	for ; err == nil && n > 0; n-- {
		_, err = w.Write(buf)
	}
	return err
}

func drain(r io.Reader) error {
	buf, err := pages(block)
	for err == nil {
		_, err = r.Read(buf)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// get fetches url n times, each on a new connection.
func get(n int, url string) error {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	buf := make([]byte, 256<<10)
	for range n {
		response, err := client.Get(url)
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, buf)
		if _ = response.Body.Close(); err != nil || response.StatusCode != http.StatusOK {
			return fmt.Errorf("status %s: %w", response.Status, err)
		}
	}
	return nil
}
