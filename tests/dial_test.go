//go:build host

package tests

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// Port 7 echoes, and says "bye" after the client's end. Port 8, on IPv6 only,
// greets and ends its own side, and then prints what it still receives.
const dialServers = `
import _socket as s
echo, greet = s.socket(), s.socket(s.AF_INET6)
echo.bind(("127.0.0.1", 7)), greet.bind(("::1", 8)), echo.listen(), greet.listen()
print("ready", flush=True)
c = s.socket(fileno=echo._accept()[0])
while data := c.recv(65536): c.sendall(data)
c.sendall(b"bye"), c.close()
c = s.socket(fileno=greet._accept()[0])
c.sendall(b"hello"), c.shutdown(s.SHUT_WR)
print(c.recv(5, s.MSG_WAITALL).decode(), flush=True)
c = echo._accept()
echo._accept()
`

func TestDialContext(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())
	require.False(t, box.Info().Network)
	servers := box.Command(t.Context(), "python3", "-ISc", dialServers)
	stdout, err := servers.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, servers.Start())
	said := bufio.NewScanner(stdout)
	require.True(t, said.Scan())
	dial := func(t *testing.T, address string) net.Conn {
		conn, err := box.DialContext(t.Context(), "tcp", address)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}

	t.Run("the host ends its side first", func(t *testing.T) {
		conn, data := dial(t, "localhost:7"), fsNoise(rounds(1, 16)*mib)
		require.NoError(t, conn.SetReadDeadline(time.Now()))
		_, err := conn.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.True(t, err.(net.Error).Timeout()) //nolint:errorlint // as net/http tests it
		require.NoError(t, conn.SetReadDeadline(time.Time{}))

		var writer sync.WaitGroup
		defer writer.Wait()
		writer.Go(func() {
			_, err := conn.Write(data)
			assert.NoError(t, err)
			assert.NoError(t, conn.(interface{ CloseWrite() error }).CloseWrite())
		})
		got, err := io.ReadAll(conn)
		require.NoError(t, err)
		require.True(t, bytes.Equal(append(data, "bye"...), got))
	})

	t.Run("the guest ends its side first", func(t *testing.T) {
		conn := dial(t, "localhost:8")
		got, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Equal(t, "hello", string(got))
		_, err = conn.Write([]byte("later"))
		require.NoError(t, err)
		require.True(t, said.Scan())
		assert.Equal(t, "later", said.Text())
		require.NoError(t, conn.Close())
		_, err = conn.Write([]byte("x"))
		assert.ErrorIs(t, err, net.ErrClosed)
	})

	t.Run("refusals", func(t *testing.T) {
		failure := func(network, address string) error {
			_, err := box.DialContext(t.Context(), network, address)
			return err
		}
		assert.ErrorIs(t, failure("tcp", "localhost:9"), syscall.ECONNREFUSED)
		assert.ErrorIs(t, failure("tcp4", "localhost:8"), syscall.ECONNREFUSED)
		assert.ErrorIs(t, failure("udp", "localhost:7"), bulkhead.ErrInvalid)
		for _, address := range []string{"localhost", ":0", ":65536", "example.com:7"} {
			assert.ErrorIs(t, failure("tcp", address), bulkhead.ErrInvalid, address)
		}

		// With one source port, a dial of that port meets itself.
		const ports = "/proc/sys/net/ipv4/ip_local_port_range"
		before := sh(t, box, "cat "+ports+"; echo 40000 40000 >"+ports)
		assert.ErrorIs(t, failure("tcp4", "localhost:40000"), syscall.ECONNREFUSED)
		sh(t, box, "echo "+before+" >"+ports)
	})

	t.Run("HTTP", func(t *testing.T) {
		sh(t, box, "mkdir /www && echo page >/www/index.html && busybox httpd -p 127.0.0.1:80 -h /www")
		client := &http.Client{Transport: &http.Transport{DialContext: box.DialContext}}
		var clients sync.WaitGroup
		for range rounds(4, 9) {
			clients.Go(func() {
				response, err := client.Get("http://localhost/")
				if assert.NoError(t, err) {
					defer response.Body.Close()
					body, err := io.ReadAll(response.Body)
					assert.NoError(t, err)
					assert.Equal(t, "page\n", string(body))
				}
			})
		}
		clients.Wait()
	})

	t.Run("closing the sandbox ends a read", func(t *testing.T) {
		conn := dial(t, "127.0.0.1:7")
		require.NoError(t, box.Close())
		_, err := conn.Read(make([]byte, 1))
		assert.Error(t, err)
	})
}

func TestConnectionsToPortsLeaveRoomForControl(t *testing.T) {
	spec := debian()
	spec.Memory = 512 * mib
	box := create(t, open(t, bulkhead.Config{}), spec)
	// This server never accepts, reads or closes.
	sh(t, box, `python3 -Sc 'import socket, time; s = socket.create_server(("127.0.0.1", 80), backlog=4096); time.sleep(9999)' >/dev/null 2>&1 &
		until grep -q ':0050 ' /proc/net/tcp; do sleep 0.1; done`)
	var open []net.Conn
	conn, err := box.DialContext(t.Context(), "tcp4", ":80")
	for ; err == nil; conn, err = box.DialContext(t.Context(), "tcp4", ":80") {
		open = append(open, conn)
	}
	require.ErrorIs(t, err, bulkhead.ErrLimit)
	require.ErrorContains(t, err, "768 connections")
	snapFork(t, box, 1)
	for _, conn := range open {
		require.NoError(t, conn.Close())
	}
	snapAwait(t, "the agent to let go", func() bool { return len(fsNames(t, box.FS(), "proc/1/fd")) < 100 })
	conn, err = box.DialContext(t.Context(), "tcp4", ":80")
	require.NoError(t, err)
	require.NoError(t, conn.Close())
}
