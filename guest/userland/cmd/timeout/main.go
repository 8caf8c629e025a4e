// Command timeout sends SIGTERM to a command that runs too long, and then exits
// with 124. u-root's takes other arguments than the usual one.
package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	const usage = "usage: timeout DURATION COMMAND [ARG...]"
	if len(os.Args) < 3 {
		fail(125, usage)
	}
	limit, err := time.ParseDuration(os.Args[1])
	if err != nil {
		limit, err = time.ParseDuration(os.Args[1] + "s")
	}
	if err != nil || limit < 0 {
		fail(125, usage)
	}
	cmd := exec.Command(os.Args[2], os.Args[3:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	if err := cmd.Start(); errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		fail(127, err)
	} else if err != nil {
		fail(126, err)
	}
	send := func(sig syscall.Signal) {
		_ = syscall.Kill(-cmd.Process.Pid, sig)
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGCONT) // it may have stopped on reading the terminal
	}
	go func() {
		for sig := range signals {
			send(sig.(syscall.Signal))
		}
	}()
	var timer *time.Timer
	if limit > 0 {
		timer = time.AfterFunc(limit, func() { send(syscall.SIGTERM) })
	}
	if err := cmd.Wait(); cmd.ProcessState == nil {
		fail(125, err)
	}
	switch status := cmd.ProcessState.Sys().(syscall.WaitStatus); {
	case timer != nil && !timer.Stop():
		os.Exit(124)
	case status.Signaled():
		os.Exit(128 + int(status.Signal()))
	default:
		os.Exit(status.ExitStatus())
	}
}

func fail(status int, problem any) {
	fmt.Fprintln(os.Stderr, "timeout:", problem)
	os.Exit(status)
}
