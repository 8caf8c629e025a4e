package main

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/pflag"

	"github.com/bulkhead-vm/bulkhead/cmd/internal/cli"
	"github.com/bulkhead-vm/bulkhead/daemon"
)

// tcpFlags say where clients with keys connect.
type tcpFlags struct {
	listen, certificate, key string
	noTLS                    bool
}

func (f *tcpFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.listen, "listen", "", "listen for clients with keys on this TCP `address`")
	flags.StringVar(&f.certificate, "tls-cert", "", "serve TLS there, with the certificates in this PEM `file`")
	flags.StringVar(&f.key, "tls-key", "", "and the private key in this `file`")
	flags.BoolVar(&f.noTLS, "no-tls", false, "listen beyond loopback without TLS, as behind a proxy that has it")
}

func (f *tcpFlags) check() error {
	if (f.certificate == "") != (f.key == "") || f.certificate != "" && (f.listen == "" || f.noTLS) {
		return errors.New("--tls-cert and --tls-key go together, with --listen and without --no-tls")
	}
	return nil
}

// serveMonitor takes a nil listener.
func serveMonitor(listener net.Listener, handler http.Handler, log *slog.Logger) (stop func()) {
	monitor := &http.Server{Handler: handler, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	if listener != nil {
		go func() {
			if err := monitor.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
				log.Error("the metrics are no longer served", "error", err)
			}
		}()
	}
	return func() { _ = monitor.Close() } // the process is ending
}

func (f *tcpFlags) listenTCP() (net.Listener, error) {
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
	path := cmp.Or(f.socket, filepath.Join(stateDir, cli.SocketName))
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
