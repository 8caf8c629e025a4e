package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

// maxConnections is how many a TCP listener has open at once.
const maxConnections = 16384

// ListenUnix makes a socket that only this user can open, in place of a dead one.
func ListenUnix(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
		conn, err := net.Dial("unix", path)
		if err == nil {
			return nil, errors.Join(fmt.Errorf("another daemon listens on %s", path), conn.Close())
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // or else Listen says that it is in use
		}
	}
	if limit := len(syscall.RawSockaddrUnix{}.Path); len(path) >= limit || path == "" || path[0] == '@' {
		return nil, fmt.Errorf("socket %q: use a file's path, of under %d bytes", path, limit)
	}
	// Linux gives the file the socket's own mode, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(closed, err)
	}}
	return config.Listen(context.Background(), "unix", path)
}

// ShareSocket lets the members of a group, given by name or number, open a socket that
// ListenUnix has just made.
func ShareSocket(path, group string) error {
	if strings.Trim(group, "0123456789") != "" {
		found, err := user.LookupGroup(group)
		if err != nil {
			return err
		}
		group = found.Gid
	}
	gid, err := strconv.ParseUint(group, 10, 31)
	if err != nil {
		return fmt.Errorf("%.40q is not a group", group)
	}
	if err := os.Lchown(path, -1, int(gid)); err != nil {
		return err
	}
	return os.Chmod(path, 0o660)
}

// ListenTCP listens with TLS, if there is a certificate. Without one it refuses any
// address but loopback, unless plain is set.
func ListenTCP(address string, certificate *tls.Certificate, plain bool) (net.Listener, error) {
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, err
	}
	if certificate == nil && !plain && !resolved.IP.IsLoopback() {
		return nil, fmt.Errorf("%q is beyond loopback, where keys would travel in the clear; give --tls-cert and --tls-key, or --no-tls", address)
	}
	tcp, err := net.ListenTCP("tcp", resolved)
	if err != nil {
		return nil, err
	}
	l := &limitedListener{tcp, make(chan struct{}, maxConnections)}
	if certificate == nil {
		return l, nil
	}
	return tls.NewListener(l, &tls.Config{Certificates: []tls.Certificate{*certificate}, NextProtos: []string{"h2", "http/1.1"}}), nil
}

// ListenPeers listens for a fleet's routers and workers. It has no limit of connections, since they have theirs.
func ListenPeers(address string, config *tls.Config) (net.Listener, error) {
	return tls.Listen("tcp", address, config)
}

// limitedListener closes the connections that are over its limit. Unlike netutil's,
// its connections keep their CloseWrite.
type limitedListener struct {
	*net.TCPListener
	slots chan struct{}
}

type limitedConn struct {
	*net.TCPConn
	free func()
}

func (l *limitedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptTCP()
		if err != nil {
			return nil, err
		}
		select {
		case l.slots <- struct{}{}:
			return &limitedConn{conn, sync.OnceFunc(func() { <-l.slots })}, nil
		default:
			_ = conn.Close()
		}
	}
}

func (c *limitedConn) Close() error {
	defer c.free()
	return c.TCPConn.Close()
}
