package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"strconv"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/sys/splice"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// maxGuestHeaderBytes bounds the head of a guest's response.
const maxGuestHeaderBytes = 1 << 20

func portAddress(port string) (string, error) {
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return "", invalid("the port %.20q is not from 1 to 65535", port)
	}
	return "localhost:" + port, nil
}

// portClosed has the words that the SDKs look for.
func portClosed(port string, err error) error {
	if errors.Is(err, api.ErrLimit) {
		return refuse(http.StatusTooManyRequests, "%v", err)
	}
	return causedBy(err, http.StatusBadGateway, fmt.Sprintf("the sandbox is running but the port is not open: %s: %.200v", port, err))
}

var errPortToken = refuse(http.StatusForbidden, "this port is not public, and the header %s is missing or wrong", headerPortToken)

// opensPort reports whether a request needs no key to reach a port.
func (b *sandbox) opensPort(port string, header http.Header) bool {
	if isInterpreter(port) {
		// It runs any code, so it is never public. Older SDKs send it only the guest's token.
		if matches(header.Get(headerToken), b.currentToken(forGuest)) {
			return true
		}
	} else if b.first.PublicPorts {
		return true
	}
	return matches(header.Get(headerPortToken), b.currentToken(forPorts))
}

// ingress passes an HTTP request, or a WebSocket, to a guest's port.
func (s *Server) ingress(c *call, id, port string) error {
	address, err := portAddress(port)
	if err != nil {
		return err
	}
	leave, err := s.enter(c, id)
	if err != nil {
		return err
	}
	defer leave()
	b, err := s.searchForStranger(c.ctx, id)
	if err != nil {
		return err
	}
	who, unknown := s.identify(c.r)
	if !b.opensPort(port, c.r.Header) && (unknown != nil || !who.owns(b.owner)) {
		return errPortToken
	}
	if c.caller, err = s.ownerOf(b); err != nil {
		return err
	}
	c.box = b
	free, err := s.charge(c, true)
	if err != nil {
		return err
	}
	defer free()
	done, err := s.wake(c, false)
	if err != nil {
		return err
	}
	defer done()
	if isInterpreter(port) {
		if err := b.briefInterpreter(c.r.Header, b.guest.Variables()); err != nil {
			return err
		}
	}
	c.proceed()
	r, end := s.untilStop(c.r)
	defer end()

	proxy := httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetXForwarded()
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = "http", address, p.In.URL.RawQuery
			if mask := b.first.HostMask; mask != "" {
				p.Out.Host = maskedHost(mask, port)
			}
			// The guest gets none of the daemon's credentials. Any other key is its own.
			for _, name := range []string{headerPortToken, headerSandbox, headerPort} {
				p.Out.Header.Del(name)
			}
			if unknown == nil {
				p.Out.Header.Del(headerKey)
			}
			if matches(p.In.Header.Get(headerToken), b.token(forGuest, c.caller)) {
				p.Out.Header.Del(headerToken)
			}
		},
		// Or a guest could steer a router.
		ModifyResponse: func(response *http.Response) error {
			fleet.Strip(response.Header)
			response.Header.Del(wire.HeaderWentBack)
			return nil
		},
		// A connection that was kept would not survive a suspension.
		Transport:     &http.Transport{DialContext: b.library.DialContext, DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxGuestHeaderBytes},
		FlushInterval: -1,
		ErrorHandler:  func(_ http.ResponseWriter, _ *http.Request, failure error) { err = portClosed(port, failure) },
		ErrorLog:      log.New(io.Discard, "", 0), // or a guest could fill the log
	}
	// A guest may answer before it has read the request.
	c.readWhileAnswering()
	proxy.ServeHTTP(c.w, r)
	return err
}

// tunnel turns the request's connection into one to a guest's port.
func (s *Server) tunnel(c *call) error {
	port := c.r.PathValue("port")
	address, err := portAddress(port)
	if err != nil {
		return err
	}
	if !strings.EqualFold(c.r.Header.Get("Upgrade"), "tcp") {
		return invalid(`this call needs HTTP/1.1 and "Upgrade: tcp"`)
	}
	done, err := s.wake(c, false)
	if err != nil {
		return err
	}
	defer done()
	guest, err := c.box.library.DialContext(c.ctx, "tcp", address)
	if err != nil {
		return portClosed(port, err)
	}
	defer guest.Close()
	conn, buffered, err := http.NewResponseController(c.w).Hijack()
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"); err != nil {
		return err
	}
	r, end := s.untilStop(c.r)
	defer end()
	defer context.AfterFunc(r.Context(), func() { _, _ = guest.Close(), conn.Close() })()
	if _, err := io.CopyN(guest, buffered, int64(buffered.Reader.Buffered())); err != nil {
		return err
	}
	splice.Join(conn, guest)
	return nil
}
