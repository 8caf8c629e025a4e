//go:build host

package tests

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/apicheck"
)

// served is a "bulkhead serve".
type served struct {
	t     testing.TB
	state string
	args  []string
	// operator talks to its socket.
	operator *client.Client
	// url is that of its TCP listener, since it last started.
	url     string
	process *exec.Cmd
	// complaints has the first of its warnings and errors.
	complaints chan complaint
}

type complaint struct {
	Time time.Time
	Msg  string
}

// serve starts a daemon on the shared state. Its default template is the small root,
// unless args say otherwise.
func serve(t testing.TB, args ...string) *served { return serveIn(t, sharedState(), args...) }

func serveAlone(t testing.TB, args ...string) *served {
	// A socket's path is too short for t.TempDir.
	state, err := os.MkdirTemp("", "served")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(state)) })
	return serveIn(t, state, args...)
}

func serveIn(t testing.TB, state string, args ...string) *served {
	t.Helper()
	return serveWithNoBase(t, state, append([]string{"--template=base=,memory=128M"}, args...)...)
}

// serveWithNoBase leaves that name to a stored template, which the flag would hide.
func serveWithNoBase(t testing.TB, state string, args ...string) *served {
	t.Helper()
	d := &served{t: t, state: state, args: args, complaints: make(chan complaint, 64)}
	d.operator = d.connect(client.Config{Address: filepath.Join(state, "bulkhead.sock")})
	d.start()
	t.Cleanup(func() {
		if d.process == nil {
			d.start()
		}
		defer d.stop(syscall.SIGTERM)
		d.clear()
	})
	d.clear()
	return d
}

// clear leaves only the engine's caches.
func (d *served) clear() {
	ctx := context.Background()
	d.removeAll()
	snapshots, err := d.operator.Snapshots(ctx)
	for _, s := range snapshots {
		err = errors.Join(err, d.operator.RemoveSnapshot(ctx, s.Name))
	}
	volumes, unlisted := d.operator.Volumes(ctx)
	for _, v := range volumes {
		err = errors.Join(err, d.operator.RemoveVolume(ctx, v.Name))
	}
	require.NoError(d.t, errors.Join(err, unlisted, os.RemoveAll(filepath.Join(d.state, "keys"))))
}

func (d *served) connect(config client.Config) *client.Client {
	c, err := client.New(config)
	require.NoError(d.t, err)
	d.t.Cleanup(c.Close)
	return c
}

// as returns a client over TCP, whose every exchange is checked against the OpenAPI document.
func (d *served) as(key string) *client.Client {
	return d.connect(client.Config{Address: d.url, Key: key, Wrap: d.checked})
}

func (d *served) checked(next http.RoundTripper) http.RoundTripper {
	return apicheck.Transport(d.t, "../docs/openapi.json", next)
}

func (d *served) start() {
	d.t.Helper()
	d.process = exec.Command("bulkhead", append([]string{
		"serve", "--state", d.state, "--listen=127.0.0.1:0", "--spares=0", "--guest-timeout", patience.String(), "--max-memory=64G",
	}, d.args...)...)
	// The jails' starter may hold the pipe for longer than the daemon lives.
	log, writer, err := os.Pipe()
	require.NoError(d.t, err)
	d.process.Stderr = writer
	require.NoError(d.t, d.process.Start())
	require.NoError(d.t, writer.Close())
	listening := make(chan string, 1)
	go func() {
		defer close(listening)
		defer log.Close()
		for lines := bufio.NewScanner(log); lines.Scan(); {
			var record struct {
				complaint
				Level, TCP string
			}
			if json.Unmarshal(lines.Bytes(), &record) != nil || record.Level != "INFO" {
				os.Stderr.WriteString("daemon: " + lines.Text() + "\n")
				select {
				case d.complaints <- record.complaint:
				default:
				}
			} else if record.Msg == "listening" {
				listening <- record.TCP
			}
		}
	}()
	address, ok := <-listening
	require.True(d.t, ok, "the daemon did not start")
	d.url = "http://" + address
}

func (d *served) stop(signal syscall.Signal) {
	d.t.Helper()
	require.NoError(d.t, d.process.Process.Signal(signal))
	if err := d.process.Wait(); signal != syscall.SIGKILL {
		require.NoError(d.t, err)
	}
	d.process = nil
	d.operator.Close()
}

func (d *served) removeAll() {
	d.t.Helper()
	boxes, err := d.operator.Sandboxes(context.Background())
	require.NoError(d.t, err)
	for _, box := range boxes {
		require.NoError(d.t, d.operator.Remove(context.Background(), box.ID))
	}
}

func (d *served) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(d.t.Context(), "bulkhead", args...)
	cmd.Env = append(os.Environ(), "BULKHEAD_STATE="+d.state)
	return cmd
}

// cli runs a command that must succeed, and returns its output less the last newline.
func (d *served) cli(args ...string) string {
	d.t.Helper()
	var stderr bytes.Buffer
	cmd := d.command(args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(d.t, err, "%q: %s", args, &stderr)
	return strings.TrimSuffix(string(out), "\n")
}

// request sends a request over TCP. header holds names and values in turn.
func (d *served) request(method, path, body string, header ...string) (status int, reply string) {
	d.t.Helper()
	request, err := http.NewRequestWithContext(d.t.Context(), method, d.url+path, strings.NewReader(body))
	require.NoError(d.t, err)
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
		if header[i] == "Host" {
			request.Host = header[i+1]
		}
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	require.NoError(d.t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	require.NoError(d.t, err)
	return response.StatusCode, string(data)
}

func (d *served) metrics() string {
	d.t.Helper()
	dial := func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", d.state+"/bulkhead.sock")
	}
	socket := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
	response, err := socket.Get("http://localhost/metrics")
	require.NoError(d.t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	require.NoError(d.t, err)
	return string(data)
}

func servedCreate(t *testing.T, c *client.Client, spec client.Spec) string {
	t.Helper()
	box, err := c.Create(t.Context(), spec)
	require.NoError(t, err)
	return box.ID
}

func servedOutput(t *testing.T, c *client.Client, id string, args ...string) string {
	t.Helper()
	var stdout, stderr bytes.Buffer
	require.NoError(t, c.Run(t.Context(), id, client.Command{Args: args, Stdout: &stdout, Stderr: &stderr}), "%q: %s", args, &stderr)
	return strings.TrimSuffix(stdout.String(), "\n")
}

func servedRead(t *testing.T, c *client.Client, id, name string) string {
	t.Helper()
	file, err := c.Open(t.Context(), id, name)
	require.NoError(t, err)
	defer file.Close()
	data, err := io.ReadAll(file)
	require.NoError(t, err)
	return string(data)
}

func servedState(t *testing.T, c *client.Client, id string) string {
	t.Helper()
	box, err := c.Sandbox(t.Context(), id)
	require.NoError(t, err)
	return string(box.State)
}

func servedRefusal(t *testing.T, status int, err error) {
	t.Helper()
	var failure *client.Error
	require.ErrorAs(t, err, &failure)
	require.Equal(t, status, failure.Status, failure.Message)
}

// servedEvent starts to listen, and returns a function that waits for an event of that kind.
func servedEvent(t *testing.T, c *client.Client, id, kind string) func() client.Event {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	events, err := c.Events(ctx, id)
	require.NoError(t, err)
	return func() (event client.Event) {
		t.Helper()
		for event, err = range events {
			require.NoError(t, err)
			if string(event.Kind) == kind {
				break
			}
		}
		return event
	}
}

// servedSpec has a network, as the SDKs' sandboxes do, so that all share a boot cache.
func servedSpec() client.Spec { return client.Spec{Policy: &client.Policy{}} }
