package gateway

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

type recordingConn struct {
	net.Conn
	sent []byte
}

func (c *recordingConn) Write(p []byte) (int, error) {
	c.sent = append(c.sent, p...)
	return 0, errors.ErrUnsupported
}

// What is read of a pass-through stream is all passed on, and a server that reads a
// hello which was let through finds no other name in it.
func FuzzHello(f *testing.F) {
	const name = "pinned.example.com"
	for _, serverName := range []string{name, "other.example.com", ""} {
		client := &recordingConn{}
		_ = tls.Client(client, &tls.Config{ServerName: serverName, InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519}}).Handshake()
		f.Add(client.sent)
	}
	f.Add([]byte("SSH-2.0-client\r\n"))
	b := newWorld(f).box("allow " + name + " passthrough")
	f.Fuzz(func(t *testing.T, input []byte) {
		stream := &flow{target: target{name: name, addr: netip.AddrPortFrom(netip.Addr{}, 443)}, network: b.Network, guest: readOnlyConn{reader: bytes.NewReader(input)}}
		start, decision := stream.checkHello()
		require.True(t, bytes.HasPrefix(input, start))
		if !decision.Allowed || !bytes.HasPrefix(input, []byte{tlsHandshake, tlsMajorVersion}) {
			return
		}
		claimed := "no hello"
		_ = tls.Server(readOnlyConn{reader: bytes.NewReader(input)}, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			claimed = hello.ServerName
			return nil, errors.ErrUnsupported
		}}).Handshake()
		require.Regexp(t, `^(?i:pinned\.example\.com\.?)?$`, claimed)
	})
}
