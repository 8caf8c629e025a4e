package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

var held sync.Map // connections, by name

// networkActions take a network as package net names it, or "tls:" and a server name.
var networkActions = map[string]action{
	"lookup": func(a []string) (string, error) {
		addresses, err := resolverAt(a[1]).LookupNetIP(context.Background(), "ip4", a[0]+".")
		if err != nil {
			return "", err
		}
		return addresses[0].Unmap().String(), nil
	},
	"lookup-service": func(a []string) (string, error) {
		_, _, err := resolverAt(a[1]).LookupSRV(context.Background(), "", "", a[0]+".")
		return done(err)
	},
	// listen gives some text to whoever connects.
	"listen": func(a []string) (string, error) {
		listener, err := net.Listen(a[0], a[1])
		if err != nil {
			return "", err
		}
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				_, _ = io.WriteString(conn, a[2])
				_ = conn.Close()
			}
		}()
		return "", nil
	},
	// talk sends some text, and returns all that comes back.
	"talk": func(a []string) (string, error) {
		conn, err := dial(a[0], a[1], "http/1.1")
		if err != nil {
			return "", err
		}
		defer conn.Close()
		_, sendErr := io.WriteString(conn, a[2])
		reply, err := io.ReadAll(conn)
		return string(reply), errors.Join(sendErr, err)
	},
	"download": func(a []string) (string, error) {
		conn, err := net.Dial("tcp4", a[0])
		if err != nil {
			return "", err
		}
		defer conn.Close()
		return printed(io.Copy(io.Discard, conn))
	},
	"get-http2": func(a []string) (string, error) {
		transport := &http.Transport{ForceAttemptHTTP2: true, DialTLSContext: func(context.Context, string, string) (net.Conn, error) { return dial(a[0], a[1], "h2") }}
		defer transport.CloseIdleConnections()
		response, err := (&http.Client{Transport: transport}).Get(a[2])
		if err != nil {
			return "", err
		}
		return response.Proto, response.Body.Close()
	},
	// send sends a datagram, from any address that it is given.
	"send": func(a []string) (string, error) {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
		if err != nil {
			return "", err
		}
		defer unix.Close(fd)
		from, to := netip.MustParseAddr(a[0]), netip.MustParseAddrPort(a[1])
		return done(errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1),
			unix.Bind(fd, &unix.SockaddrInet4{Addr: from.As4()}),
			unix.Sendto(fd, []byte(a[2]), 0, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())})))
	},
	// echo sends a line on a connection that it keeps, and returns the reply.
	"echo": func(a []string) (string, error) {
		kept, ok := held.Load(a[0])
		if !ok {
			conn, err := net.Dial("tcp4", a[1])
			if err != nil {
				return "", err
			}
			kept, _ = held.LoadOrStore(a[0], conn)
		}
		if _, err := io.WriteString(kept.(net.Conn), a[2]+"\n"); err != nil {
			return "", err
		}
		return bufio.NewReader(kept.(net.Conn)).ReadString('\n')
	},
}

func resolverAt(address string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(_ context.Context, network, _ string) (net.Conn, error) { return net.Dial(network, address) }}
}

func dial(network, address, protocol string) (net.Conn, error) {
	name, secure := strings.CutPrefix(network, "tls:")
	if !secure {
		return net.Dial(network, address)
	}
	// The probe plays a guest that takes any certificate.
	return tls.Dial("tcp4", address, &tls.Config{
		ServerName: name, NextProtos: []string{protocol}, InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519},
	})
}
