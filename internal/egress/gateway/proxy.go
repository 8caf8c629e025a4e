package gateway

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
)

const maxProxyReplyBytes = 64 << 10

// parseProxy returns nil for none, and otherwise a URL with a port.
func parseProxy(text string) (*url.URL, error) {
	if text == "" {
		return nil, nil
	}
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	// The error would quote the password.
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" || len(u.Path) > 1 || u.RawQuery != "" || u.Fragment != "" {
		return nil, errors.New("the proxy is not a URL such as http://user:password@proxy.example.com:3128")
	}
	if u.Port() == "" {
		u.Host = net.JoinHostPort(u.Hostname(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
	}
	return u, nil
}

// tunnel asks the proxy at the far end of c to connect to address.
func (g *Gateway) tunnel(ctx context.Context, c net.Conn, address string) (net.Conn, error) {
	socket := c
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	if g.proxy.Scheme == "https" {
		c = tls.Client(c, &tls.Config{ServerName: g.proxy.Hostname(), RootCAs: g.roots()})
	}
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{"User-Agent": {"bulkhead"}}}
	if user := g.proxy.User; user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(c); err != nil {
		return nil, err
	}
	reader := bufio.NewReader(io.LimitReader(c, maxProxyReplyBytes))
	reply, err := http.ReadResponse(reader, request) //nolint:bodyclose // what follows is the tunnel
	if err != nil {
		return nil, errors.New("it sent no valid reply")
	}
	if reply.StatusCode/100 != 2 {
		return nil, fmt.Errorf("it answered %d %s", reply.StatusCode, http.StatusText(reply.StatusCode))
	}
	// A server that speaks first may have done so already.
	early, _ := reader.Peek(reader.Buffered())
	return &replayConn{c, early}, nil
}

// A replayConn reads again what has been read from it.
type replayConn struct {
	net.Conn
	replay []byte
}

func (c *replayConn) Read(p []byte) (int, error) {
	if len(c.replay) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.replay)
	c.replay = c.replay[n:]
	return n, nil
}

func (c *replayConn) CloseWrite() error { return closeWrite(c.Conn) }
