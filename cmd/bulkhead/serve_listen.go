package main

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead/daemon"
)

func (f *serveFlags) listenTCP() (net.Listener, error) {
	if f.certificate == "" {
		return daemon.ListenTCP(f.listen, nil, f.noTLS)
	}
	certificate, err := tls.LoadX509KeyPair(f.certificate, f.key)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	return daemon.ListenTCP(f.listen, &certificate, false)
}

// listeners are opened first, while the process is root.
type listeners struct {
	api     []net.Listener
	monitor net.Listener
	// addresses is for the log.
	addresses []any
}

func (l *listeners) close() {
	for _, listener := range append(l.api, l.monitor) {
		if listener != nil {
			_ = listener.Close() // its server may have
		}
	}
}

func (f *serveFlags) open(l *listeners, stateDir string) (err error) {
	if f.listen != "" {
		tcp, err := f.listenTCP()
		if err != nil {
			return err
		}
		l.api, l.addresses = append(l.api, tcp), append(l.addresses, "tcp", tcp.Addr().String())
	}
	if f.monitor != "" {
		if l.monitor, err = daemon.ListenTCP(f.monitor, nil, true); err != nil {
			return err
		}
		l.addresses = append(l.addresses, "monitor", l.monitor.Addr().String())
	}
	if os.Geteuid() != 0 {
		return errors.New("start the daemon as root, which it gives up once its helper has started")
	}
	if err := os.MkdirAll(stateDir, 0o700); err != nil {
		return err
	}
	path := cmp.Or(f.socket, filepath.Join(stateDir, socketName))
	socket, err := daemon.ListenUnix(path)
	if err != nil {
		return err
	}
	l.api, l.addresses = append(l.api, socket), append(l.addresses, "socket", path)
	if f.socketGroup == "" {
		return nil
	}
	if err := daemon.ShareSocket(path, f.socketGroup); err != nil {
		return fmt.Errorf("--socket-group: %w", err)
	}
	if f.socket != "" {
		return nil
	}
	return letPass(stateDir)
}

// letPass lets anyone reach what a folder holds by name, as far as its own mode allows.
func letPass(folder string) error {
	info, err := os.Stat(folder)
	if err != nil {
		return err
	}
	return os.Chmod(folder, info.Mode()|0o001)
}
