package main

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"
)

// notifyReady is for a unit with Type=notify. See sd_notify(3).
func notifyReady() error {
	path := os.Getenv("NOTIFY_SOCKET")
	if path == "" {
		return nil
	}
	conn, err := net.Dial("unixgram", path)
	if err != nil {
		return err
	}
	_, err = conn.Write([]byte("READY=1"))
	return errors.Join(err, conn.Close())
}

// hostIsGoingDown tells a service's stop at a shutdown from one at an upgrade, which come
// as the same signal.
func hostIsGoingDown() bool {
	if os.Getenv("INVOCATION_ID") == "" {
		return false // systemd did not start this
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output() // it fails for any state but one
	return strings.TrimSpace(string(state)) == "stopping"
}
