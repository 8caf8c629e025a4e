// Package splice joins two connections.
package splice

import (
	"crypto/tls"
	"io"
	"time"
)

// probeEvery is how often a side that has finished sending is asked whether it has gone.
const probeEvery = time.Second

// Join copies both ways, and passes on a half close. It returns once both directions have
// ended, or one has and its sender has gone. The caller then closes both.
func Join(a, b io.ReadWriteCloser) {
	finished := make(chan io.Writer, 2)
	for to, from := range map[io.ReadWriteCloser]io.ReadWriteCloser{a: b, b: a} {
		go func() {
			_, err := io.Copy(to, from)
			if half, ok := to.(interface{ CloseWrite() error }); err != nil || !ok || half.CloseWrite() != nil {
				_, _ = a.Close(), b.Close()
			}
			finished <- from
		}()
	}
	quiet := <-finished
	if secure, ok := quiet.(*tls.Conn); ok {
		quiet = secure.NetConn()
	}
	for {
		select {
		case <-finished:
			return
		case <-time.After(probeEvery):
		}
		// This fails at once on a Unix socket. Over TCP it does after a keep-alive has been reset.
		if _, err := quiet.Write(nil); err != nil {
			return
		}
	}
}
